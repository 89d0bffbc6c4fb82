"""What the fields of a body do. The requests run on this thread, so these tests need no server."""

import io
import json

import pytest
from PIL import Image

from mlx_spec import generate, load, stream_generate
from mlx_spec.engine.ngrams.table import NgramTable
from mlx_spec.formats.grammar import GrammarVocabulary
from mlx_spec.prefix import store as prefix_store
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.store import PrefixStore, state_identity
from mlx_spec.prompting import images as prompt_images
from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.apis.messages import MessagesBody
from mlx_spec.server.apis.responses import ResponsesBody
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import ServerReply
from mlx_spec.server.service import Service
from mlx_spec.zoo.cards import all_cards
from tests.engine.test_overlap import load_overlapping
from tests.server.test_safety import make_worker, serve_on_this_thread
from tests.support import reciter as script
from tests.support.families import write_family
from tests.support.images import PICTURE, QWEN, data_url
from tests.support.models import FIXTURES, edit_json
from tests.support.scripted import saying, write_thinker

HELLO = [{"role": "user", "content": "Hello"}]
CHAT_ROUTES = {ChatCompletionBody: "messages", MessagesBody: "messages", ResponsesBody: "input"}
VARIABLES_TEMPLATE = (
    "{% if documents %}{{ documents[0].text }} {{ style.share }} {{ nothing }}{% endif %}"
    "{% for m in messages %} {{ m.content }}{% endfor %}"
)
GB = 10**9


def service_for(folder, **options):
    defaults = {"temperature": 0, "presence_penalty": 0, "max_tokens": 8, "tree_size": 4}
    sampling = all_cards()["qwen3.5-9b"].sampling
    return Service(*load(folder, **options), sampling=sampling, defaults=defaults, variables={})


@pytest.fixture(scope="module")
def reciting(reciter):
    return service_for(reciter)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A random model with a context of 200 tokens, whose template shows some variables."""
    folder = write_thinker(tmp_path_factory.mktemp("plain"), max_position_embeddings=200)
    edit_json(folder / "tokenizer_config.json", chat_template=VARIABLES_TEMPLATE)
    return service_for(folder, drafter=None)


def parsed(body_class, fields):
    start = {CHAT_ROUTES[body_class]: HELLO} if body_class in CHAT_ROUTES else {"prompt": "Hello"}
    return body_class.parse(json.dumps({**start, **fields}).encode())


def prompt_text(service, body_class, **fields):
    (request,) = service.requests(parsed(body_class, fields).inference())
    return service.tokenizer.decode(request.prompt.tokens)


def respond(service, body_class, prefix_cache=None, **fields):
    """Return the JSON of the response, or with `stream` the text of its events."""
    body = parsed(body_class, fields)
    requests = service.requests(body.inference())
    replies = [ServerReply(len(request.prompt)) for request in requests]
    formatter = body.formatter("any", service.tokenizer, replies)
    rounds = serve_on_this_thread(make_worker(service.model, prefix_cache or PrefixCache(0)), *requests)
    events = "".join(formatter.update(index, tokens) for index, each in enumerate(rounds) for tokens in each)
    return events if body.stream else formatter.whole()


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"thinking_token_budget": 2},
        {"thinking_budget_tokens": 2},
        {"reasoning": {"max_tokens": 2}},
    ],
    ids=str,
)
def test_a_budget_ends_the_reasoning(reciting, fields):
    message = respond(reciting, ChatCompletionBody, **fields)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("".join(script.THOUGHT[:2]), "".join(script.ANSWER[:4]))


@pytest.mark.parametrize("budget", [0, 1, 3, 4])
def test_a_budget_gives_the_same_text_drafted_or_plain(reciting, budget):
    expected = "".join([*script.THOUGHT[:budget], "</think>", "\n\n", *script.ANSWER][:9])
    for tree_size in (1, 8):
        options = {"max_tokens": 9, "thinking_budget": budget, "tree_size": tree_size}
        assert generate(reciting.model, reciting.tokenizer, HELLO, **options) == expected


@pytest.mark.parametrize("schema", [pytest.param(None, marks=pytest.mark.slow), {"const": "yes"}], ids=str)
@pytest.mark.parametrize(
    ("family", "start", "end"),
    [
        ("qwen3", "<think>", "</think>"),
        ("gemma-4", "<|channel>thought", "<channel|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|>"),
    ],
)
def test_a_budget_counts_from_the_start_of_the_thought_in_each_format(tmp_path, family, start, end, schema):
    model, tokenizer = load(write_family(tmp_path, family), drafter=None)
    options = {"thinking_budget": 3, "json_schema": schema, "enable_thinking": True, "tree_size": 4}
    expected = tokenizer.encode(f"{start}~~~{end}", add_special_tokens=False)
    responses = stream_generate(model, tokenizer, HELLO, len(expected), **options, **saying(tokenizer, start + "~" * 9))
    assert [response.token for response in responses] == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma-4", "gpt-oss"])
def test_a_sampled_reply_under_a_budget_and_a_schema_is_the_same_when_rounds_overlap(tmp_path, family):
    folder = write_family(tmp_path, family, "qwen3_5")
    options = {"thinking_budget": 3, "json_schema": {"const": "yes"}, "max_tokens": 80, "temperature": 1, "seed": 2}
    expected = generate(*load(folder, backend="mlx", precise=True), HELLO, tree_size=1, **options)
    assert '"yes"' in expected
    for tree_size in (1, 6):
        assert generate(*load_overlapping(folder, drafter=folder), HELLO, tree_size=tree_size, **options) == expected


def test_a_budget_leaves_a_tag_in_the_answer_alone(plain):
    text = "See <think> here and there."
    options = {"thinking_budget": 0, "enable_thinking": False, **saying(plain.tokenizer, text)}
    assert generate(plain.model, plain.tokenizer, HELLO, **options) == text


@pytest.mark.parametrize("body_class", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled"}}, True),
        ({"thinking": False}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"chat_template_kwargs": {"enable_thinking": None}, "think": True}, True),
    ],
    ids=str,
)
def test_every_chat_route_takes_every_thinking_switch(reciting, body_class, fields, thinks):
    assert prompt_text(reciting, body_class, **fields).endswith("<think>\n" if thinks else "</think>\n\n")


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=str)
def test_the_reasoning_can_be_left_out(reciting, fields):
    message = respond(reciting, ChatCompletionBody, **fields)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "".join(script.ANSWER[:3])}


def test_omitted_thinking_comes_back_in_its_signature(reciting):
    thinking = {"type": "adaptive", "display": "omitted"}
    assert "thinking_delta" not in respond(reciting, MessagesBody, thinking=thinking, stream=True)
    block, _ = respond(reciting, MessagesBody, thinking=thinking)["content"]
    assert block["thinking"] == ""
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "dark"}]}
    history = [*HELLO, {"role": "assistant", "content": [block, call]}, result]
    assert "".join(script.THOUGHT) in prompt_text(reciting, MessagesBody, messages=history)


def test_old_reasoning_is_cleared_on_request():
    def kept(body_class, **fields):
        messages = parsed(body_class, fields).inference().messages
        return [message["reasoning_content"] for message in messages if message.get("reasoning_content")]

    turns = [[*HELLO, {"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}] for text in "ab"]
    for keep, expected in [("all", ["a", "b"]), ({"type": "thinking_turns", "value": 1}, ["b"])]:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert kept(MessagesBody, messages=[*turns[0], *turns[1], *HELLO], context_management=edits) == expected
    items = [*HELLO, {"type": "reasoning", "summary": [{"text": "a"}]}]
    items += [*HELLO, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "b"}]}]
    assert kept(ResponsesBody, input=items) == ["a", "b"]
    assert kept(ResponsesBody, input=items, reasoning={"context": "current_turn"}) == ["b"]


def test_system_messages_change_the_tools_and_the_effort_and_may_be_cleared():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    tools = [
        {"name": name, "input_schema": {}, "defer_loading": name != "first"} for name in ("first", "late", "never")
    ]
    messages = [*HELLO, {"role": "system", "content": "Old.", "clear_at": "next_user_message"}, *HELLO]
    messages += [{"role": "system", "content": "New.", "clear_at": "next_user_message"}]
    messages += [change("tool_removal", name="first"), change("tool_addition", name="late")]
    messages += [change("tool_addition", definition={"name": "inline", "input_schema": {}})]
    messages += [{"role": "system", "output_config": {"effort": "low"}}]
    inference = parsed(MessagesBody, {"messages": messages, "tools": tools}).inference()
    assert [tool["function"]["name"] for tool in inference.options["tools"]] == ["late", "inline"]
    assert [message["content"] for message in inference.messages] == ["Hello", "Hello", "New."]
    assert inference.options["reasoning_effort"] == "low"


def test_documents_search_results_refusals_and_verbosity_reach_the_prompt(plain):
    text = [{"type": "text", "text": "wet"}]
    document = {"type": "document", "title": "A", "context": "B", "source": {"type": "content", "content": text}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": text}
    prompt = prompt_text(plain, MessagesBody, messages=[{"role": "user", "content": [document, found]}])
    assert prompt.strip() == "Title: A\nContext: B\nwet\nTitle: C\nSource: D\nwet"
    messages = [{"role": "system", "content": "Rules."}, *HELLO, {"role": "assistant", "refusal": "No."}, *HELLO]
    prompt = prompt_text(plain, ChatCompletionBody, messages=messages, verbosity="low")
    assert prompt.strip() == "Rules.\n\nKeep your answers brief. Hello No. Hello"


@pytest.mark.parametrize("body_class", CHAT_ROUTES)
def test_a_template_variable_is_any_json_value_but_never_a_control_token(plain, body_class):
    end = plain.tokenizer.eos_token
    variables = {"documents": [{"text": end}], "style": {"share": 0.5}, "nothing": None}
    (request,) = plain.requests(parsed(body_class, {"chat_template_kwargs": variables}).inference())
    assert plain.tokenizer.decode(request.prompt.tokens) == f"{end} 0.5 None Hello"
    assert plain.tokenizer.eos_token_id not in request.prompt.tokens
    for bad in ({"chat_template": "x"}, {"documents": 3}, {"style": {end: 1}}):
        with pytest.raises(APIError):
            prompt_text(plain, body_class, chat_template_kwargs=bad)


def test_only_the_allowed_tools_are_offered():
    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    options = parsed(ResponsesBody, {"tools": tools, "tool_choice": choice}).inference().options
    assert ([tool["function"]["name"] for tool in options["tools"]], options["tool_choice"]) == (["b"], "required")


def test_automatic_truncation_drops_the_oldest_turns(plain):
    turn = [{"role": "user", "content": "X" * 150}, {"role": "assistant", "content": "Y" * 50}]
    fields = {"instructions": "Rules.", "input": [*turn, *HELLO]}
    assert prompt_text(plain, ResponsesBody, **fields, truncation="auto").strip() == "Rules. Hello"
    with pytest.raises(APIError):
        prompt_text(plain, ResponsesBody, **fields)


@pytest.mark.parametrize(
    ("body_class", "fields", "named"),
    [
        (ResponsesBody, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (ResponsesBody, {"tools": [{"type": "apply_patch"}]}, "apply_patch"),
        (ResponsesBody, {"stop": "a"}, "stop"),
        (ResponsesBody, {"n": 2}, "n"),
        (MessagesBody, {"logit_bias": {"1": 1}}, "logit_bias"),
        (TextCompletionBody, {"response_format": {"type": "json_object"}}, "response_format"),
        (ChatCompletionBody, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (ChatCompletionBody, {"add_generation_prompt": False}, "add_generation_prompt"),
        (ChatCompletionBody, {"cache_salt": ""}, "cache_salt"),
    ],
    ids=str,
)
def test_a_field_that_the_route_lacks_is_refused_by_name(body_class, fields, named):
    with pytest.raises(APIError, match=named) as caught:
        parsed(body_class, fields).inference()
    assert (caught.value.status, caught.value.param) == (400, next(iter(fields)))


def test_the_other_routes_names_for_a_limit_and_for_stop_strings_are_understood():
    assert parsed(ResponsesBody, {"max_tokens": 3}).inference().options["max_tokens"] == 3
    assert parsed(MessagesBody, {"stop": ["a"]}).inference().options["stop"] == ["a"]


def test_what_agents_send_unasked_is_taken(reciting):
    claude_code = {
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "me"},
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
    }
    codex = {
        "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
        "include": ["reasoning.encrypted_content"],
        "tools": [{"type": "web_search"}, {"type": "image_generation"}, {"type": "tool_search", "execution": "client"}],
        "store": False,
        "prompt_cache_key": "thread",
        "client_metadata": {"id": "1"},
    }
    mlx_lm = {"draft_model": "other", "num_draft_tokens": 3, "adapters": None, "logprobs": False, "n": 1}
    expected = prompt_text(reciting, ChatCompletionBody)
    for body_class, fields in [(MessagesBody, claude_code), (ResponsesBody, codex), (ChatCompletionBody, mlx_lm)]:
        assert prompt_text(reciting, body_class, **fields) == expected


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_requests_with_the_same_salt_share_a_prefix(plain, tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(prefix_store, "BYTES_PER_SAVED_TOKEN", GB)
    in_memory = PrefixCache(10, GB)
    completions = []
    for salt in (None, "a", "b", "a", None, "b"):
        on_restart = PrefixCache(0, GB, PrefixStore(tmp_path, GB, state_identity(plain.model)))
        prefix_cache = on_restart if on_disk else in_memory
        completions.append(respond(plain, TextCompletionBody, prefix_cache, prompt="X" * 40, cache_salt=salt))
        on_restart.close()
    reusable = completions[0]["usage"]["prompt_tokens"] - 1
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in completions] == [0] * 3 + [reusable] * 3
    assert len({each["choices"][0]["text"] for each in completions}) == 1


def test_a_salted_reply_is_neither_drafted_from_others_nor_learned(plain, monkeypatch):
    def drafted(**fields):
        usage = respond(plain, TextCompletionBody, prompt="A secret", temperature=1, seed=1, **fields)["usage"]
        return usage["completion_tokens_details"]["accepted_prediction_tokens"]

    kept = []
    monkeypatch.setattr(plain.model.memo, "keep_reply", kept.append)
    plain.model.ngrams.clear()
    assert (drafted(cache_salt="a"), len(kept)) == (0, 0)
    assert (drafted(), len(kept)) == (0, 1)
    assert drafted() > 0
    assert drafted(cache_salt="b") == 0


def test_low_detail_shrinks_one_image_and_a_salt_parts_the_embeddings(monkeypatch):
    monkeypatch.setattr(prompt_images, "LOW_DETAIL_TOKENS", 16)  # The tiny model's images have at most 64 tokens.
    service = service_for(FIXTURES / QWEN, drafter=None)
    large = io.BytesIO()
    Image.new("RGB", (256, 256)).save(large, "PNG")

    def images(data, *details, **fields):
        parts = [{"type": "image_url", "image_url": {"url": data_url(data), "detail": each}} for each in details]
        body = parsed(ChatCompletionBody, {"messages": [{"role": "user", "content": parts}], **fields})
        return service.requests(body.inference())[0].prompt.images

    low, high = images(large.getvalue(), "low", "high")
    assert low.span.length == 16 < high.span.length
    for salt in (None, "a", "b", "a"):
        images(PICTURE.read_bytes(), "auto", cache_salt=salt)[0].embed()
    assert len(service.model.vision._embeddings) == 3


def test_several_replies_prepare_no_more_than_one(plain, monkeypatch):
    calls = []
    for owner, name in [
        (GrammarVocabulary, "compile"),
        (NgramTable, "of_texts"),
        (plain.tokenizer._tokenizer, "encode"),
    ]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, call=original, name=name, **k: calls.append(name) or call(*a, **k))

    def calls_for(n):
        calls.clear()
        fields = {"prediction": {"content": "Hello"}, "response_format": {"type": "json_object"}, "think": False}
        assert len(respond(plain, ChatCompletionBody, n=n, **fields)["choices"]) == n
        return sorted(calls)

    calls_for(1)  # The first request also fills the tokenizer's caches.
    assert calls_for(3) == calls_for(1)
    assert set(calls) == {"compile", "of_texts", "encode"}
