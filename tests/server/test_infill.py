"""Completion in an editor: the prompt's format, the two routes, and what a keystroke costs."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_spec import load
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import resolve
from mlx_spec.generation.scheduler import Scheduler, run_alone
from mlx_spec.options import LineLimits
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prompting.infill import Infill, Snippet
from mlx_spec.prompting.prompt import prepare
from mlx_spec.server.apis.infill import InfillBody
from mlx_spec.text import line_limits
from mlx_spec.text.line_limits import LineFilter
from tests.support.scripted import add_markers, saying
from tests.support.serving import ScriptedServer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"]
CODE = "".join(f"def f{number}(x):\n    return x + {number}\n" for number in range(5))
# llama.vim sends these fields.
VIM_REQUEST = {
    "id_slot": 0,
    "input_prefix": "def f(x):\n",
    "prompt": "    y =",
    "input_suffix": "\n    return y\n",
    "input_extra": [{"text": "import os\nimport sys\n", "time": [1, 2], "filename": "a.py"}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 10**6,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A hybrid model with Qwen's FIM tokens, which are not marked as special there either."""
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path_factory.mktemp("fim") / "model")
    add_markers(folder, QWEN, special=False)
    return folder


@pytest.fixture(scope="module")
def coder(folder):
    return load(folder, precise=True)


@pytest.fixture(scope="module")
def server(folder):
    with ScriptedServer(folder.with_name("script.json"), "--model", folder) as server:
        yield server


def tokens_of(model, tokenizer, infill, **options):
    return prepare(infill, resolve(model, tokenizer, options)).tokens


def test_the_prompt_has_the_format_of_qwen_coder(coder):
    tokenizer = coder[1]
    file = "<|fim_prefix|>a = <|fim_suffix|>\nb = 2<|fim_middle|>"
    assert tokens_of(*coder, Infill("a = ", "\nb = 2")) == tokenizer.encode(file)
    repository = f"<|repo_name|>myproject\n<|file_sep|>x.py\nx\n<|file_sep|>y.py\ny\n<|file_sep|>filename\n{file}"
    snippets = [Snippet("x.py", "x\n"), Snippet("y.py", "y\n")]
    assert tokens_of(*coder, Infill("a = ", "\nb = 2", snippets)) == tokenizer.encode(repository)


def test_in_the_format_of_code_llama_only_the_prefix_gets_a_space(coder):
    pieces = ["<unk>", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁", "\n", "a", "b"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="<unk>")
    tokens = tokens_of(coder[0], tokenizer, Infill("a", "b"))
    assert [pieces[token] for token in tokens] == ["▁<PRE>", "▁", "a", "▁<SUF>", "b", "▁<MID>"]


def test_a_control_token_in_a_file_stays_text(coder):
    tokenizer = coder[1]
    text = f"<|fim_suffix|> <|file_sep|>{tokenizer.eos_token}"
    tokens = tokens_of(*coder, Infill(text, text, [Snippet(text, text)]))
    controls = [tokenizer.decode([token]) for token in tokens if token in tokenizer.get_added_vocab().values()]
    assert controls == ["<|repo_name|>", "<|file_sep|>", "<|file_sep|>", *QWEN[:3]]
    assert tokenizer.decode(tokens).count(text) == 4


def test_the_oldest_snippets_make_room_for_the_reply(coder):
    model, tokenizer = coder
    tokens = tokens_of(*coder, Infill("a", "b", [Snippet(f"{n}.py", CODE[:40]) for n in range(40)]), max_tokens=50)
    kept = [int(number) for number in re.findall(r"(\d+)\.py", tokenizer.decode(tokens))]
    assert kept == list(range(kept[0], 40))
    assert model.context_length - 100 < len(tokens) <= model.context_length - 50


def test_a_model_without_the_tokens_says_so(llama):
    with pytest.raises(ArgumentError, match="no fill-in-the-middle tokens"):
        tokens_of(*llama, Infill("a", "b"))


def test_the_suffix_is_drafted_from(coder):
    model, tokenizer = coder
    line = "quartz jumps over my vexed black sphinx"
    drafted = []
    for suffix in ("nothing", line):
        options = resolve(*load(model.folder), {"tree_size": 8, **saying(tokenizer, line)})
        responses = list(run_alone(Request(prepare(Infill("a", suffix), options), options)))
        drafted.append(sum(response.source == "lookup" for response in responses) / len(responses))
    assert drafted[0] < 0.2 and drafted[1] > 0.5


def test_a_keystroke_prefills_little_beyond_the_suffix_and_never_changes_the_text(coder):
    model, tokenizer = coder
    options = resolve(*coder, {"max_tokens": 2})
    cache = PrefixCache(max_entries=10)
    suffix = CODE[:30]
    typed = "y = f1(2) + f3(4) * 5"
    counts = []
    for step, length in enumerate([*range(len(typed)), *range(len(typed), 0, -1)]):
        prompt = prepare(Infill(CODE + typed[:length], suffix), options, is_reused=True)
        request = Request(prompt, options)
        scheduler = Scheduler(model, prefix_cache=cache, prefill_budget=4)
        scheduler.add(request)
        scheduler.start_waiting()
        is_dropped = step % 3 == 1
        if is_dropped:
            request.settings = replace(request.settings, prefill_step_size=4)
            list(scheduler.step())
            assert not request.sequence.is_decoding
        while not is_dropped and not request.is_finished:
            list(scheduler.step())
        scheduler.remove(request)
        counts.append(len(prompt) - request.cached_tokens - len(tokenizer.encode(suffix)))
        if step % 12 == 11:
            cold = Request(replace(prompt, is_reused=False, checkpoints=()), options)
            assert request.sequence.tokens[len(prompt) :] == [response.token for response in run_alone(cold)]
    assert counts[0] > 64 and max(counts[1:]) <= 16
    assert len(cache._entries) == 1  # So typing evicts no conversation.


@pytest.mark.parametrize("size", [1, 2, 5, 99])
def test_a_reply_ends_before_a_line_with_too_little_indentation(size):
    text = "x\n  a\n\t\t b\n c\n  d"
    lines = LineFilter(LineLimits(indent=2, seconds=0))
    pieces = [lines.add(text[start : start + size]) for start in range(0, len(text), size) if not lines.has_ended]
    assert ("".join(pieces), lines.has_ended) == ("x\n  a\n\t\t b\n", True)


def test_a_reply_that_is_late_finishes_its_line(monkeypatch):
    monkeypatch.setattr(line_limits, "perf_counter", iter(range(9)).__next__)
    lines = LineFilter(LineLimits(indent=0, seconds=1.5))
    added = [(lines.add(text), lines.has_ended) for text in ("a", "\n", "b", "c\nd")]
    assert added == [("a", False), ("\n", False), ("b", False), ("c\n", True)]


def test_samplers_switch_off_the_defaults_that_they_do_not_list():
    options = InfillBody.parse(json.dumps(VIM_REQUEST).encode()).inference().options
    assert (options["temperature"], options["presence_penalty"], options["top_k"]) == (0, 0, 40)


def test_a_completion_with_a_suffix_keeps_its_first_space_and_ends_at_a_fim_token(server):
    server.say({"": " 1<|file_sep|>more"})
    (choice,) = server.client().completions.create(model="any", prompt="a =", suffix="\nb").choices
    assert (choice.text, choice.finish_reason) == (" 1", "stop")
    for path, body in ("/v1/completions", {"prompt": [1]}), ("/v1/chat/completions", {"messages": []}):
        status, content = server.ask(path, {**body, "suffix": "b"})
        assert status == 400 and "suffix" in content["error"]["message"]


def test_llama_vim_warms_the_cache_and_reads_its_fields(server):
    server.say({"": " x\n    y += 1\ndef g"})
    warming = {**VIM_REQUEST, "input_prefix": "", "prompt": "", "input_suffix": "", "n_predict": 0, "samplers": []}
    assert server.ask("/infill", {**warming, "response_fields": [""]}) == (200, {})
    _, text = server.ask_for_text("/infill", VIM_REQUEST)
    assert re.search(r'"content"\s*:"', text)  # llama.vim drops any other response.
    content = json.loads(text)
    assert list(content) == VIM_REQUEST["response_fields"]
    assert content["content"] == " x\n    y += 1\n"
    _, whole = server.ask("/infill", {**warming, "response_fields": []})
    assert (whole["content"], whole["tokens_predicted"]) == ("", 0)
    assert content["timings/prompt_n"] < whole["tokens_evaluated"]


def test_several_replies_come_as_a_list_and_a_stream_ends_with_the_timings(server):
    server.say({"": "one two"})
    body = {"input_prefix": "a", "input_suffix": "b", "stop": [" two"]}
    _, results = server.ask("/infill", {**body, "n_cmpl": 2})
    assert [(each["index"], each["content"], each["stop_type"]) for each in results] == [
        (0, "one", "word"),
        (1, "one", "word"),
    ]
    _, stream = server.ask_for_text("/infill", {**body, "stream": True})
    events = [json.loads(line) for line in re.findall(r"^data: (.*)", stream, re.MULTILINE)]
    assert "".join(event["content"] for event in events) == "one"
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["timings"]["prompt_n"] > 0
