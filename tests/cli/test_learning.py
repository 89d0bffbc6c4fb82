"""What `--learn` keeps, who can read it, and what `pull`, `forget` and `train --learned` do."""

import json
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from mlx_spec import MlxSpecError, batch_generate, generate, load, stream_generate
from mlx_spec.cli.main import run
from mlx_spec.engine.ngrams.cache import ScoredReply
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.learning import head_start, store
from mlx_spec.learning.learned import learned_folder, learned_store
from mlx_spec.learning.store import ReplyStore, folder_name
from mlx_spec.prompting.chat_template import prompt_tokens, user_turn
from mlx_spec.runs.corpus import Corpus
from mlx_spec.training import learned_replies, scoring
from mlx_spec.training.features import FeatureReader
from tests.support import reciter as script
from tests.support.models import FIXTURES, change_weights
from tests.support.serving import Server


@pytest.fixture(autouse=True)
def config(empty_cache, tmp_path, monkeypatch):
    """Give each test a cache and a config file of its own, and return the file's path."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/mlx-spec").mkdir(parents=True)
    return tmp_path / "config/mlx-spec/config.toml"


def reply_of(prompt, written):
    likeliest = np.repeat(np.array(written, np.int32)[:, None], 5, axis=1)
    return ScoredReply(np.array([*prompt, *written], np.int32), likeliest, np.full(likeliest.shape, 0.125, np.float16))


def texts_in(replies, prompt_tokens=None):
    return [reply.tokens.tolist() for reply in replies.newest_first(prompt_tokens)]


def kept(loaded):
    return texts_in(learned_store(*loaded))


def answer(loaded, prompt=(1, 2, 3), **options):
    """Return the prompt's and the reply's tokens, and the tokens per pass."""
    responses = list(stream_generate(*loaded, list(prompt), 40, **{"tree_size": 8, **options}))
    return [*prompt, *(response.token for response in responses)], responses[-1].stats.tokens_per_pass


def test_nothing_is_kept_unless_the_user_asks(tiny, command, config, empty_cache):
    answer(load(tiny()))
    assert command("generate", "-p", "a", "-m", 3)[0] == command("chat", "-m", 3, stdin="a")[0] == 0
    config.write_text("learn = true")
    answer(load(tiny(), learn=False))
    assert command("generate", "-p", "a", "-m", 3, "--no-learn")[0] == 0
    assert command("bench", "--limit", 1, "--no-mlx-lm", "-m", 3)[0] == 0
    assert command("train", "--replies", 2, "--steps", 1, "-m", 3, "--out", config.with_name("out"))[0] == 0
    with pytest.raises(MlxSpecError, match="True or False"):
        load(tiny(), learn="no")
    assert not (empty_cache / "learned").exists()
    assert "keeping replies on disk" in command("generate", "-p", "a", "-m", 3)[2]
    assert len(kept(load(tiny()))) == 1


def test_the_probe_and_the_calibration_are_not_kept(tiny, monkeypatch):
    monkeypatch.setattr("mlx_spec.loading.drafter.has_mtp", lambda *_: True)  # The model then drafts for itself.
    loaded = load(tiny(), learn=True)
    assert loaded[0].drafter is not None
    text, _ = answer(loaded, kv_budget=32)
    assert kept(loaded) == [text]


@pytest.mark.parametrize("options", [{}, {"tree_size": 1}, {"temperature": 0.5, "seed": 1}])
def test_a_later_load_drafts_the_same_text_from_a_kept_reply(tiny, options):
    text, first_rate = answer(load(tiny()), **options | {"tree_size": 8})
    assert answer(load(tiny(), learn=True), **options)[0] == text
    later = load(tiny())
    later_text, later_rate = answer(later, **options | {"tree_size": 8})
    assert later_text == text and later_rate > 2 * first_rate
    assert kept(later) == [text] and not later[0].head_start


def test_closed_streams_and_batches_are_kept_but_not_the_rest_of_a_cached_text(tiny):
    loaded = load(tiny(), learn=True)
    cache = loaded[0].make_cache()
    stream = stream_generate(*loaded, [7], 40, prompt_cache=cache)
    taken = [next(stream).token for _ in range(3)]
    stream.close()
    generate(*loaded, [8], max_tokens=4, prompt_cache=cache)
    generate(replace(loaded[0]), loaded[1], [9], max_tokens=4)
    first, second = batch_generate(*loaded, [[1], [2]], max_tokens=4, return_token_ids=True).token_ids
    assert sorted(kept(loaded)) == [[1, *first], [2, *second], [7, *taken]]


def test_a_killed_server_has_kept_its_tool_call_privately(tiny, llama, empty_cache, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(empty_cache.parent))
    folder = tiny(max_position_embeddings=2000)
    tools = [{"type": "function", "function": {"name": "ping", "parameters": {"type": "object", "properties": {}}}}]
    with Server("--model", folder, "--learn") as server:
        completions = server.client().chat.completions
        completions.create(model="any", messages=user_turn("Hi"), tools=tools, tool_choice="required", max_tokens=40)
    (reply,) = learned_store(*load(folder)).newest_first()
    assert "ping" in llama[1].decode(reply.tokens[-len(reply.likeliest) :].tolist())
    paths = [learned_folder(), *learned_folder().rglob("*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize(
    ("settings", "flags", "count"),
    [
        ("", ["--learn"], 1),
        ("learn = true", [], 1),
        ("learn = true", ["--no-learn"], 0),
        ("learn = true\nhistory = false", [], 0),
        ("history = false", ["--learn"], 1),
    ],
)
def test_a_chat_keeps_its_choice_for_the_next_model(tiny, command, config, settings, flags, count):
    config.write_text(settings)
    assert command("chat", "-m", 3, *flags, stdin=f"one\n/model {tiny('qwen3')}\ntwo")[0] == 0
    assert [len(list(learned_folder(str(folder)).glob("*"))) for folder in (tiny(), tiny("qwen3"))] == [count, count]


def test_a_disk_that_cannot_be_written_gives_one_warning(tiny, empty_cache, caplog):
    empty_cache.mkdir(parents=True)
    (empty_cache / "learned").write_text("a file in the place of the folder")
    loaded = load(tiny(), learn=True)
    assert answer(loaded)[0] == answer(loaded)[0]
    assert caplog.text.count("could not be kept") == 1


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 20)), min_size=1, max_size=10))
def test_the_newest_replies_that_fit_the_limits_stay(llama, tmp_path_factory, lengths):
    replies = ReplyStore(tmp_path_factory.mktemp("store"), llama[1], 512)
    texts = []
    sizes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "MAX_FILES", 4)
        patch.setattr(store, "MAX_BYTES", 3000)
        for number, (prompt_length, length) in enumerate(lengths):
            replies.add(reply_of(range(prompt_length), [number] * length))
            texts.insert(0, [*range(prompt_length)[-32:], *[number] * length])
            sizes.insert(0, max(replies.folder.iterdir()).stat().st_size)
    assert texts_in(replies, prompt_tokens=32) == texts[: min(4, (np.cumsum(sizes) <= 3000).sum())]


def test_writers_need_no_lock_and_clear_what_a_killed_one_left(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILES", 20)
    folder = tmp_path / "store"
    folder.mkdir()
    (folder / ".partial-0-1.safetensors").write_text("half")

    def write(writer):
        for number in range(40):
            ReplyStore(folder, llama[1], 512).add(reply_of([writer], [number]))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(3)))
    assert len(texts_in(ReplyStore(folder, llama[1], 512))) == len(list(folder.iterdir())) == 20


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": "2"},
        {"tokenizer": "another"},
        {"tokens": np.array([1, 512, 3], np.int32)},
        {"tokens": np.array([1.0, 2, 3], np.float32)},
        {"tokens": np.array([3], np.int32)},
        {"likeliest": np.full((1, 5), -1, np.int32)},
        {"likeliest": np.array(1, np.int32)},
        {"probabilities": np.full((1, 5), np.nan, np.float16)},
        {"probabilities": None},
        "cut short",
    ],
)
def test_a_file_that_cannot_be_used_is_skipped(tiny, llama, change):
    replies = learned_store(*llama)
    replies.add(reply_of([1, 2], [3]))
    (path,) = replies.folder.iterdir()
    replies.add(reply_of([4], [5]))
    if change == "cut short":
        path.write_bytes(path.read_bytes()[:-1])
    else:
        with safe_open(path, "numpy") as file:
            metadata = {key: change.get(key, value) for key, value in file.metadata().items()}
        arrays = {key: change.get(key, value) for key, value in load_file(path).items()}
        save_file({key: value for key, value in arrays.items() if value is not None}, path, metadata)
    assert kept(load(tiny())) == [[4, 5]]


def test_the_stored_sample_is_found_and_read(llama):
    name = folder_name("Owner/Model")
    (reply,) = ReplyStore(FIXTURES / "released/learned" / name, llama[1], 512).newest_first()
    assert reply.tokens.tolist() == [1, 2, 3, 4, 5]
    assert reply.likeliest.tolist() == [[4] * 5, [5] * 5] and (reply.probabilities == 0.125).all()
    assert folder_name("SmolLM2-360M") == folder_name("HuggingFaceTB/SmolLM2-360M-Instruct") != name


def test_models_counts_what_is_kept_and_only_forget_deletes_it(tiny, command, capsys, empty_cache):
    folders = [str(tiny(bits=0)), str(tiny("qwen3"))]
    for folder in folders:
        assert command("generate", "--model", folder, "--bits", 4, "-p", "a", "-m", 3, "--learn")[0] == 0
    assert len(kept(load(folders[0]))) == 1  # Another quantization has the same replies.
    head_start.head_start_store(*load(folders[1])).add(reply_of([1], [2]))
    assert run(["models", "--json"]) == 0
    size = sum(path.stat().st_size for path in learned_folder().glob("*/*"))
    assert json.loads(capsys.readouterr().out)["learned_bytes"] == size
    assert run(["rm", "-y", folders[0]]) == 0
    assert f"`mlx-spec forget {folders[0]}`" in capsys.readouterr().err

    assert run(["forget", folders[0]]) == 0
    assert "Deleted 1 reply" in capsys.readouterr().out
    assert list(learned_folder().iterdir()) == [learned_folder(folders[1])]
    assert [run(["forget", name]) for name in (folders[0], "", "..")] == [2, 2, 2]
    assert run(["forget"]) == 0
    assert not list(learned_folder().iterdir()) and len(load(folders[1])[0].head_start) == 1


@pytest.fixture
def few_prompts(monkeypatch):
    monkeypatch.setattr(head_start, "prompts_in_turn", lambda: ["one", "two", "three"])
    monkeypatch.setattr(head_start, "MAX_REPLY_TOKENS", 12)


def test_pull_makes_a_head_start_once_for_the_same_weights(tiny, command, config, tmp_path, few_prompts, monkeypatch):
    monkeypatch.setattr(head_start, "prompts_in_turn", lambda: ["one", "far too long " * 400, "two", "three"])
    config.write_text("learn = true")
    folder = shutil.copytree(tiny(), tmp_path / "model")
    prompt = prompt_tokens(load(folder)[1], user_turn("two"))
    text, rate = answer(load(folder, learn=False), prompt)
    assert "head start" not in command("pull", "--model", folder, "--no-lookup")[2]
    assert "head start has 36 tokens" in command("pull", "--model", folder)[2]
    assert "head start" not in command("pull", "--model", folder)[2]
    assert not learned_folder().exists()
    later_text, later_rate = answer(load(folder, learn=False), prompt)
    assert later_text == text and later_rate > rate
    change_weights(folder)
    assert "head start has 36 tokens" in command("pull", "--model", folder, "--drafter", folder)[2]
    assert len(load(folder)[0].head_start) == 3


def test_a_trained_drafter_needs_no_head_start():
    assert not head_start.needs_head_start(*load(FIXTURES / "target_qwen3_5", drafter=FIXTURES / "dflash"))


def test_a_head_start_has_replies_that_think_and_others(reciter, few_prompts):
    head_start.make_head_start(*load(reciter))
    model, tokenizer = load(reciter)
    starts = [tokenizer.decode(reply.likeliest[:1, 0].tolist()) for reply in model.head_start]
    assert sorted(starts) == [script.THOUGHT[0], script.ANSWER[0], script.ANSWER[0]]


def test_a_head_start_leaves_out_replies_that_loop(tmp_path_factory, few_prompts, monkeypatch):
    monkeypatch.setattr(head_start, "MAX_REPLY_TOKENS", 60)
    looper = script.write_reciter(tmp_path_factory.mktemp("looper"), ["Sorry.\n", "Again.\n"], loops=True)
    assert head_start.make_head_start(*load(looper)) == 0


@pytest.mark.parametrize("seconds_per_row", [0.05, 0.25])
def test_a_slow_model_stops_within_a_minute_and_keeps_its_unfinished_replies(tiny, monkeypatch, seconds_per_row):
    loaded = load(tiny(max_position_embeddings=2000))
    rows = []
    schedule = Scheduler._schedule

    def counting(scheduler, *arguments):
        batch = schedule(scheduler, *arguments)
        rows.extend(1 if each.sequence.is_decoding else len(each.sequence.next_prompt_chunk()) for each in batch)
        return batch

    monkeypatch.setattr(Scheduler, "_schedule", counting)
    monkeypatch.setattr(time, "monotonic", lambda: seconds_per_row * sum(rows))
    assert head_start.make_head_start(*loaded) > 0
    assert 25 < time.monotonic() <= 60


def test_training_gets_all_of_a_long_reply_after_a_shortened_prompt(llama, monkeypatch):
    monkeypatch.setattr(learned_replies, "FIRST_TOKENS", 2)
    monkeypatch.setattr(learned_replies, "LAST_TOKENS", 4)
    replies = learned_store(*llama)

    def add(numbers):
        for number in numbers:
            replies.add(reply_of([number, *range(100, 120)], [200, 201, 202, 203, 204]))
        return learned_replies.read_learned(replies, max_tokens=3)

    earlier = add(range(40))
    pieces = [(piece.tokens.tolist(), piece.start) for part in earlier for piece in part if piece.tokens[0] == 7]
    assert sorted(pieces) == [
        ([7, 100, 116, 117, 118, 119, 200, 201, 202], 6),
        ([7, 100, 119, 200, 201, 202, 203, 204], 6),
    ]
    later = add(range(80))
    trained_on = {piece.tokens[0] for piece in earlier.training + later.training}
    assert trained_on.isdisjoint(piece.tokens[0] for piece in earlier.held_out + later.held_out)


def test_train_tunes_on_the_kept_replies_and_scores_on_others_of_them(llama, command, tmp_path, monkeypatch):
    arguments = ("train", "--learned", "--replies", 4, "--steps", 1, "-m", 4, "--out", tmp_path / "out")
    status, _, err = command(*arguments)
    assert status == 2 and "Too few" in err and not (tmp_path / "out").exists()
    for number in range(16):
        learned_store(*llama).add(reply_of([number], [400, 401, 402]))
    read = FeatureReader.read
    seen = {True: set(), False: set()}

    def watching(reader, reply):
        if reply.tokens[1] == 400:
            seen[reader.kept_prompt_tokens == reply.start].add(reply.tokens[0])  # Only scoring keeps a whole prompt.
        return read(reader, reply)

    monkeypatch.setattr(FeatureReader, "read", watching)
    status, out, _ = command(*arguments)
    assert status == 0 and "  yours: " in out
    assert seen[True] and seen[False] and seen[True].isdisjoint(seen[False])
    assert not (tmp_path / "out.training/corpus").exists()  # `forget` would miss a copy.


def test_train_without_thinking_is_another_job(reciter, command, tmp_path):
    arguments = ("train", "--model", reciter, "--replies", 2, "--steps", 1, "-m", 3, "--out", tmp_path / "out")
    assert command(*arguments, "--no-think")[0] == 0
    model, tokenizer = load(reciter)
    replies = Corpus(tmp_path / "out.training/corpus", tokenizer, model.vocab_size).replies.values()
    assert {tokenizer.decode(reply.tokens[reply.start :].tolist()) for reply in replies} == {"".join(script.ANSWER[:3])}
    assert "other --no-think" in command(*arguments)[2]


@pytest.mark.parametrize(
    ("yours", "others", "is_recommended", "remark"),
    [
        ((1.67, 1.69), (4.32, 4.13), False, "no better"),
        ((2.0, 1.8), (2.0, 2.5), False, "no better"),
        ((1.0, 1.3), (1.0, 1.6), False, "not yet good enough"),
        ((1.7, 2.2), (4.3, 4.1), True, "worse on others"),
        ((1.0, 1.9), (1.0, 1.4), True, None),
    ],
)
@pytest.mark.slow
def test_train_recommends_only_a_gain(command, tmp_path, monkeypatch, yours, others, is_recommended, remark):
    monkeypatch.setattr(scoring, "score", lambda name, *_: scoring.Score(name, *(yours if name == "yours" else others)))
    _, out, err = command("train", "--replies", 2, "--steps", 1, "-m", 3, "--out", tmp_path / "out")
    assert ("Use it with" in out) == ("[models." in err) == is_recommended
    assert remark in out if remark else "The result" not in out


def test_train_has_to_beat_the_configured_drafter(tiny, command, config, tmp_path):
    sizes = ("--replies", 2, "--steps", 1, "-m", 8)
    assert command("train", *sizes, "--out", tmp_path / "weak")[0] == 0
    config.write_text(f'[models."{tiny()}"]\ndrafter = "{tiny()}"')
    _, out, _ = command("train", *sizes, "--drafter", tmp_path / "weak", "--out", tmp_path / "out")
    assert f"the drafter that you have now, {tiny()}." in out and "Use it with" not in out
