"""The bodies' sampling fields come from the engine's declarations."""

from dataclasses import asdict

import pytest

from mlx_spec.engine.sampling_options import SAMPLING_OPTIONS, Declared, SamplingOption
from mlx_spec.server.apis.base import with_sampling_fields
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.errors import APIError
from mlx_spec.server.service import Service
from mlx_spec.zoo.cards import RecommendedSampling
from tests.support.serving import request_for

TEXT = {"prompt": "Hello"}
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def service(llama):
    return Service(*llama, sampling=RecommendedSampling({}, {}), defaults={}, variables={})


@pytest.mark.parametrize("body", [TEXT, CHAT], ids=["text", "chat"])
def test_each_declared_option_reaches_the_engine(service, body):
    values = {}  # All are different, and none is a default.
    for number, (name, option) in enumerate(SAMPLING_OPTIONS.items(), start=1):
        values[name] = number if option.number_type is int else number / 100
    settings = request_for(service, {**body, **values}).settings
    others = {"logit_bias": {}, "reply_start": settings.penalties.reply_start}
    assert {**asdict(settings.sampling), **asdict(settings.penalties)} == {**values, **others}


def test_a_newly_declared_option_becomes_a_field_and_a_keyword(monkeypatch):
    declared = Declared("An option that the server has never heard of.", low=0, high=1)
    monkeypatch.setitem(SAMPLING_OPTIONS, "novel_p", SamplingOption("novel_p", float, False, declared))
    schema = with_sampling_fields(TextCompletionBody)
    assert schema.parse(b'{"prompt": "a", "novel_p": 0.5}').options() == {"novel_p": 0.5}
    with pytest.raises(APIError, match="novel_p: Input should be less than or equal to 1"):
        schema.parse(b'{"prompt": "a", "novel_p": 1.5}')


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("temperature", [0, 1000], [-0.1, float("inf"), "hot"]),
        ("top_p", [0, 1], [-0.1, 1.1]),
        ("min_p", [0, 1], [-0.1, 1.1]),
        ("top_k", [0, 2**31], [-2, 2**31 + 1, 1.5]),
        ("seed", [-(2**70), 2**70], [1.5]),
        ("repetition_penalty", [0, 100], [-0.1, 101]),
        ("presence_penalty", [-2, 2], [-2.1, 2.1]),
        ("frequency_penalty", [-2, 2], [-2.1, 2.1]),
        ("repetition_context_size", [0, 2**31], [-1, 2**31 + 1]),
        ("presence_context_size", [0, 2**31], [-1, 2**31 + 1]),
        ("frequency_context_size", [0, 2**31], [-1, 2**31 + 1]),
    ],
)
def test_the_range_of_each_option(service, name, accepted, refused):
    for value in accepted:
        assert request_for(service, {**TEXT, name: value}).prompt.tokens
        assert TextCompletionBody.model_validate({**TEXT, name: value}).options() == {name: value}
    for value in refused:
        with pytest.raises(APIError, match=name) as caught:
            request_for(service, {**TEXT, name: value})
        assert caught.value.status == 400


@pytest.mark.parametrize("body", [TEXT, CHAT], ids=["text", "chat"])
def test_a_setting_means_what_it_does_on_other_servers(service, body):
    request = request_for(service, {**body, "presence_penalty": 1.5, "temperature": 1, "top_p": 0})
    settings = request.settings
    assert (settings.temperature_first, settings.sampling.top_k) == (True, 1)
    assert (settings.penalties.reply_start, settings.penalties.presence_context_size) == (len(request.prompt), 0)
    penalized = {**body, "repeat_penalty": 1.3}
    assert request_for(service, {**penalized, "repeat_last_n": 0}).settings.penalties is None
    assert request_for(service, {**penalized, "repeat_last_n": -1}).settings.penalties.repetition_context_size == 0
