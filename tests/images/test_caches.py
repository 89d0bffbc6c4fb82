"""An image is encoded and prefilled once, and no other image is ever taken for it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mlx_spec import Chat, load
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.store import PrefixStore, state_identity
from mlx_spec.vision import families
from tests.support.images import GEMMA, OTHER_PICTURE, PICTURE, QWEN, cases, question, seeing
from tests.support.models import FIXTURES
from tests.support.requests import new_request

OPTIONS = {"enable_thinking": False}
GB = 10**9


def serve(loaded, prefix_cache, messages, max_tokens=8, **options):
    """Return the reply's tokens, and the request."""
    request = new_request(*loaded, messages, max_tokens, OPTIONS | options, is_reused=True)
    return [response.token for response in run_alone(request, prefix_cache)], request


@pytest.fixture
def watched(request, monkeypatch):
    """Return a model that has seen no image, with the images that its encoder and its passes are given."""
    loaded = load(FIXTURES / request.param, drafter=None, precise=True)
    encoder = loaded[0].vision.encoder()
    target = loaded[0].target
    seen = SimpleNamespace(loaded=loaded, encoded=[], prefilled=[])
    embed = encoder.embed
    verify = target.verify
    monkeypatch.setattr(encoder, "embed", lambda image, limit: seen.encoded.append(image) or embed(image, limit))
    monkeypatch.setattr(
        target, "verify", lambda parts: seen.prefilled.extend(p for p in parts if p.image) or verify(parts)
    )
    return seen


@pytest.mark.parametrize("watched", [QWEN, GEMMA], indirect=True)
def test_later_and_other_questions_run_neither_the_encoder_nor_the_images_prefill(watched):
    chat = Chat(*watched.loaded, max_tokens=3, **OPTIONS)
    chat.send(question())
    chat.send("Say more.")
    chat.messages.clear()
    chat.send(question("How old is it?", image=PICTURE.read_bytes()))
    chat.messages.clear()
    chat.send(question("How old is it?"), json_schema={"type": "integer"})
    assert (len(watched.encoded), len(watched.prefilled)) == (1, 1)


@pytest.mark.parametrize("name", [QWEN, GEMMA])
@settings(max_examples=3)
@given(order=st.permutations(sorted(cases(QWEN))), entries=st.sampled_from([1, 10]))
def test_cases_in_any_order_keep_their_replies(name, order, entries):
    prefix_cache = PrefixCache(entries)
    for case in map(cases(name).get, order):
        assert serve(seeing(name), prefix_cache, case["messages"])[0] == case["greedy_ids"][:8]


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_a_stored_prefix_serves_its_own_image_alone(name, tmp_path):
    def after_restart(case):
        prefix_cache = PrefixCache(10, GB, PrefixStore(tmp_path, GB, state_identity(seeing(name)[0])))
        tokens, request = serve(seeing(name), prefix_cache, cases(name)[case]["messages"])
        prefix_cache.close()
        assert tokens == cases(name)[case]["greedy_ids"][:8]
        return request.cached_tokens, request.prompt.images[0].span

    after_restart("one_image")
    cached, span = after_restart("other_image")
    assert cached <= span.start
    for case in ("second_turn", "second_turn_new_image"):
        cached, span = after_restart(case)
        assert cached >= span.end


def test_one_other_pixel_or_another_limit_makes_another_image():
    pixels = Image.open(PICTURE).convert("RGB")
    changed = pixels.copy()
    changed.putpixel((pixels.width - 1, pixels.height - 1), (1, 2, 3))
    prefix_cache = PrefixCache(10)
    serve(seeing(), prefix_cache, [question(image=pixels)], 1)
    for image, options in ((changed, {}), (pixels, {"max_image_tokens": 12})):
        _, request = serve(seeing(), prefix_cache, [question(image=image)], 1, **options)
        assert request.cached_tokens <= request.prompt.images[0].span.start
    assert len(request.prompt.images[0].embed()) <= 12


def test_a_chat_keeps_the_image_that_was_sent_when_its_file_changes(tmp_path):
    path = tmp_path / "screenshot.png"
    path.write_bytes(PICTURE.read_bytes())
    chat = Chat(*seeing(), max_tokens=24, **OPTIONS)
    assert chat.send(question(path=path)["content"]).text == cases(QWEN)["one_image"]["greedy_text"]
    path.write_bytes(OTHER_PICTURE.read_bytes())
    chat.save(tmp_path / "chat.json")
    path.unlink()
    resumed = Chat(*seeing(), max_tokens=24, **OPTIONS)
    resumed.load(tmp_path / "chat.json")
    assert resumed.send("Say more.").text == cases(QWEN)["second_turn"]["greedy_text"]


def test_text_opens_no_encoder(monkeypatch):
    opened = []
    monkeypatch.setattr(families, "import_module", opened.append)
    Chat(*load(FIXTURES / QWEN, drafter=None)).send("Hello", max_tokens=2)
    assert opened == []


def test_a_reply_to_an_image_is_not_stored_for_learning():
    model, tokenizer = seeing()
    model = replace(model)
    kept = []
    model.memo.keep_reply = kept.append
    serve((model, tokenizer), None, [question()], 2)
    assert kept == []
    serve((model, tokenizer), None, [{"role": "user", "content": "Hello"}], 2)
    assert len(kept) == 1
