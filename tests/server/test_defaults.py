"""The defaults for the options that a body leaves out."""

import pytest

from mlx_spec import load
from mlx_spec.server.service import Service
from mlx_spec.zoo.cards import all_cards
from tests.support import reciter as script
from tests.support.serving import Server, request_for

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_reply_runs_to_its_end_and_a_request_can_think_despite_no_think(reciter):
    with Server("--model", reciter, "--no-think") as server:
        create = server.client().chat.completions.create
        (plain,) = create(model="default_model", messages=HELLO).choices
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        (cut,) = create(model="default_model", messages=HELLO, max_tokens=6, extra_body=thinking).choices
    assert (plain.message.content, plain.finish_reason) == ("".join(script.ANSWER), "stop")
    assert (cut.message.reasoning, cut.finish_reason) == ("".join(script.THOUGHT), "length")


@pytest.fixture(scope="module")
def loaded(reciter):
    return load(reciter, drafter=None)


@pytest.mark.parametrize(
    ("flags", "body", "expected"),
    [
        ({}, {"messages": HELLO}, (1.0, 0.95, 20)),
        ({}, {"messages": HELLO, "reasoning_effort": "none"}, (0.7, 0.8, 20)),
        ({}, {"prompt": "Hello"}, (0.7, 0.8, 20)),
        ({}, {"messages": HELLO, "temperature": None}, (1.0, 0.95, 20)),
        ({"temperature": 0.3}, {"messages": HELLO}, (0.3, 0.95, 20)),
        ({"temperature": 0.3, "top_k": 0}, {"messages": HELLO, "temperature": 0, "top_p": 1}, (0, 1, 0)),
    ],
    ids=str,
)
def test_the_body_wins_over_a_flag_and_a_flag_over_the_card(loaded, flags, body, expected):
    recommended = all_cards()["qwen3.5-9b"].sampling
    service = Service(*loaded, sampling=recommended, defaults=flags, variables={})
    sampling = request_for(service, body).settings.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == expected
