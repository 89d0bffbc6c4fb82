"""Each image reaches the model in its place, or is refused, or leaves a note. None is dropped in silence."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from mlx_spec import Chat, MlxSpecError, generate, load
from mlx_spec.chat.tool_runner import run_call
from mlx_spec.errors import ContextLengthError
from mlx_spec.formats.tools import ToolCall
from mlx_spec.prompting.images import CANNOT_SEE_NOTE
from tests.support.families import call_message
from tests.support.images import GEMMA, OTHER_PICTURE, PICTURE, QWEN, cases, data_url, question, seeing
from tests.support.models import FIXTURES
from tests.support.requests import new_request

IMAGE = {"type": "image", "path": PICTURE}
DAMAGED = {"type": "image_url", "image_url": {"url": data_url(PICTURE.read_bytes()[:99])}}
REMOTE = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
AUDIO = {"type": "input_audio", "input_audio": {}}
ANSWER = {"role": "assistant", "content": "A logo."}
NEVER_MIND = {"role": "user", "content": "Never mind."}


def prompt_of(loaded, messages, **options):
    return new_request(*loaded, messages, options={"enable_thinking": False, **options}).prompt


def user(*parts):
    return {"role": "user", "content": list(parts)}


def tool_loop(*parts):
    return [*cases(QWEN)["tool_result"]["messages"][:2], {"role": "tool", "tool_call_id": "call0", "content": parts}]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "path": str(PICTURE)},
        {"type": "image", "image": PICTURE.read_bytes()},
        {"type": "image", "image": Image.open(PICTURE)},
        {"type": "image_url", "image_url": {"url": data_url(PICTURE.read_bytes())}},
    ],
    ids=["path", "bytes", "pillow", "url"],
)
def test_each_form_of_a_part_gives_the_same_reply(part):
    text = generate(*seeing(), [user(part, "What is this?")], max_tokens=24, enable_thinking=False)
    assert text == cases(QWEN)["one_image"]["greedy_text"]


@pytest.mark.parametrize(("name", "typed"), [(QWEN, "<|vision_start|><|image_pad|>"), (GEMMA, "<|image|>")])
def test_a_placeholder_that_a_user_types_stays_text(name, typed):
    prompt = prompt_of(seeing(name), [question(f"What is {typed}?")])
    (image,) = prompt.images
    assert prompt.tokens.count(prompt.tokens[image.span.start]) == image.span.length
    assert f"What is {typed}?" in seeing(name)[1].decode(prompt.tokens)


@pytest.mark.parametrize(
    ("sees", "part", "refusal", "note"),
    [
        (False, IMAGE, "cannot see images", CANNOT_SEE_NOTE),
        (True, DAMAGED, "damaged or incomplete", "could not be shown. An image is damaged"),
        (True, REMOTE, "not fetched from URLs", "could not be shown. Images are not fetched"),
        (True, AUDIO, "type 'input_audio'", "An attachment of the type 'input_audio' was here"),
    ],
)
def test_what_cannot_be_shown_is_refused_only_when_it_has_just_been_attached(family, sees, part, refusal, note):
    loaded = seeing() if sees else family("qwen3.5")
    for messages in ([user(part)], [user(part), ANSWER], [NEVER_MIND, ANSWER, user("Look.", part)]):
        with pytest.raises(MlxSpecError, match=refusal):
            prompt_of(loaded, messages)
    later = (
        [user(part), ANSWER, NEVER_MIND],
        [user(part), NEVER_MIND],
        tool_loop(part),
        [*tool_loop(part), NEVER_MIND],
    )
    for messages in later:
        assert note in loaded[1].decode(prompt_of(loaded, messages).tokens)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([{"role": "system", "content": [IMAGE]}, NEVER_MIND], {}, "role 'system' has an image"),
        ([{**NEVER_MIND, "images": [PICTURE]}], {}, 'the key "images"'),
        ([NEVER_MIND], {"image": PICTURE}, "Give a message the part"),
        ([question(path="missing.png"), ANSWER, NEVER_MIND], {}, "Cannot read the image"),
        ([question()], {"max_image_tokens": 0}, "max_image_tokens"),
        ([question()], {"chat_template_args": {"chat_template": "Hello"}}, "shows 0 of these 1 images"),
    ],
)
def test_an_image_that_would_be_lost_is_refused(messages, options, cause):
    with pytest.raises(MlxSpecError, match=cause):
        prompt_of(seeing(), messages, **options)


def test_mlx_lms_cache_is_refused_because_it_cannot_hold_the_positions():
    with pytest.raises(MlxSpecError, match="prompt_cache cannot hold images"):
        prompt_of(seeing(), [question()], prompt_cache=seeing()[0].make_cache())


def test_a_folder_without_its_tower_says_so_and_still_answers_text(tmp_path):
    for path in (FIXTURES / QWEN).glob("*.*"):
        if path.name != "preprocessor_config.json":
            (tmp_path / path.name).symlink_to(path)
    loaded = load(tmp_path, drafter=None)
    with pytest.raises(MlxSpecError, match=r"cannot see images\. .*preprocessor_config\.json"):
        prompt_of(loaded, [question()])
    assert CANNOT_SEE_NOTE in loaded[1].decode(prompt_of(loaded, tool_loop(IMAGE)).tokens)


def test_images_count_towards_the_context_and_old_turns_make_room():
    model, tokenizer = seeing()
    model = replace(model, context_length=160)
    with pytest.raises(ContextLengthError, match="at least 168 tokens"):  # The last is never looked at.
        prompt_of((model, tokenizer), [user(*[IMAGE] * 7, DAMAGED)])
    chat = Chat(model, tokenizer, truncate=True, max_tokens=2, enable_thinking=False)
    lengths = [chat.send(question()).prompt_tokens for _ in range(4)]
    assert chat.omitted and lengths[0] < lengths[1] <= max(lengths) <= 160


@pytest.mark.parametrize("reads_tool_messages", [True, False], ids=["gemma 4", "its first template"])
def test_the_images_of_several_results_reach_gemma_in_order(reads_tool_messages):
    template = (FIXTURES / GEMMA / "chat_template.jinja").read_text()
    template = template if reads_tool_messages else template.replace("tool_call_id", "unknown_key")
    loaded = load(FIXTURES / GEMMA, {"chat_template": template}, drafter=None)
    calls = call_message(("look", {}), ("look", {}))
    parts = [IMAGE, {"type": "image", "path": OTHER_PICTURE}]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": ["Here.", part]}
        for call, part in zip(calls["tool_calls"], parts, strict=True)
    ]
    prompt = prompt_of(loaded, [NEVER_MIND, calls, *results])
    expected = [prompt_of(loaded, [user(part)]).images[0].span.digest for part in parts]
    assert [image.span.digest for image in prompt.images] == expected
    assert loaded[1].decode(prompt.tokens).count("Here.") == 2


@pytest.mark.parametrize(
    "result", [Image.open(PICTURE), PICTURE.read_bytes(), [{"zoom": 2}, Image.open(PICTURE)]], ids=type
)
def test_a_python_tool_may_return_an_image(result):
    message = run_call(ToolCall(id="call0", name="look", arguments={}), {"look": lambda: result})
    json.dumps(message)
    prompt = prompt_of(seeing(), tool_loop(*message["content"]))
    assert len(prompt.images) == 1
    assert ('{"zoom": 2}' in seeing()[1].decode(prompt.tokens)) == isinstance(result, list)


def test_a_saved_chat_cannot_name_a_file_to_read(tmp_path):
    chat = Chat(*seeing())
    chat.messages = [question()]
    chat.save(tmp_path / "chat.json")
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert saved["messages"][0]["content"][0]["image_url"]["url"] == data_url(PICTURE.read_bytes())
    (tmp_path / "chat.json").write_text(json.dumps({**saved, "messages": [question(path=str(PICTURE))]}))
    with pytest.raises(MlxSpecError, match="damaged"):
        chat.load(tmp_path / "chat.json")
