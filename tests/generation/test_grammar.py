import json

import llguidance.hf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, Field

from mlx_spec import MlxSpecError, generate, load, stream_generate
from mlx_spec.drafters.lookup import NgramIndex
from mlx_spec.generation.grammar import SPACING
from mlx_spec.generation.json_schema import schema_text
from tests.support.models import EOS


class Pet(BaseModel):
    name: str = Field(max_length=6)
    legs: int = Field(ge=0, le=8)
    is_house_trained: bool


SAMPLING = [{}, {"temperature": 1.0, "seed": 1}, {"temperature": 1.0, "top_k": 3, "seed": 2}]


@pytest.mark.parametrize("sampling", SAMPLING, ids=["greedy", "sampled", "filtered"])
def test_the_schema_is_enforced_while_drafting_and_prunes_the_tree(tiny, sampling):
    loaded = load(tiny(), drafter=tiny("llama", 8), lookup=False)
    plain, drafted = (list(stream_generate(*loaded, "Pet:", json_schema=Pet, tree_size=n, **sampling)) for n in (1, 8))
    assert [r.token for r in plain] == [r.token for r in drafted]
    assert Pet.model_validate_json("".join(r.text for r in drafted)) and drafted[-1].finish_reason == "stop"
    assert drafted[-1].stats.tokens_per_pass > 3
    assert all(r.logprobs[r.token] > -np.inf == r.logprobs.min() for r in drafted)


def test_it_is_what_a_masking_processor_gives_in_mlx_lm(tiny):
    model, tokenizer = mlx_lm.load(str(tiny("llama", 0)))
    grammar = LLMatcher.grammar_from_json_schema({**Pet.model_json_schema(), "additionalProperties": False}, SPACING)
    matcher, prompt = (
        LLMatcher(llguidance.hf.from_tokenizer(tokenizer._tokenizer, 512, EOS), grammar, log_level=0),
        [4, 5],
    )

    def mask(tokens, logits):
        if tokens.size > len(prompt):
            matcher.consume_token(tokens[-1].item())
        return mx.where(mx.array(np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0), logits, -mx.inf)

    expected = mlx_lm.generate(model, tokenizer, prompt, logits_processors=[mask])
    assert generate(*load(tiny("llama", 0)), prompt, json_schema=Pet.model_json_schema()) == expected


@pytest.mark.parametrize("tree_size", [16, "auto"])
def test_forced_tokens_are_proposed_without_any_drafter(llama, tree_size, monkeypatch):
    monkeypatch.setattr(NgramIndex, "continuation", lambda *_: [])
    schema = {"const": {"status": "all systems are working normally", "code": 1234}}
    responses = list(stream_generate(*llama, "Go", json_schema=schema, tree_size=tree_size))
    assert json.loads("".join(r.text for r in responses)) == schema["const"]
    assert {r.source for r in responses} == {"grammar", "target"}
    assert tree_size == "auto" or responses[-1].stats.tokens_per_pass > 8


def test_an_object_gets_other_keys_than_its_properties_only_if_it_says_so():
    def closed(**more):
        schema = {"items": {"properties": {"a": {"const": {"properties": {"b": 1}}}}, **more}}
        return json.loads(schema_text(schema))["items"]

    assert closed() == {"properties": {"a": {"const": {"properties": {"b": 1}}}}, "additionalProperties": False}
    assert closed(additionalProperties=True)["additionalProperties"] is True
    assert all("additionalProperties" not in closed(**more) for more in ({"required": ["c"]}, {"allOf": []}))


def nested(levels):
    schema = {}
    for _ in range(levels - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "nothing"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "cannot be enforced"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": [{1, 2}]}, "not JSON"),
        ("{", "not JSON"),
        ([], "is a list"),
        ({"const": "x" * 10**6}, "1 MB"),
        (nested(65), "64 levels"),
        (nested(5000), "64 levels"),
    ],
    ids=range(10),
)
def test_a_bad_schema_is_refused_at_the_call(llama, schema, words):
    with pytest.raises(MlxSpecError, match=words) as caught:
        stream_generate(*llama, "a", json_schema=schema)
    assert "\n" not in str(caught.value)


def test_penalties_and_bias_are_mlx_lms(llama):
    keywords = {"logit_bias": {7: 1.5}, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    theirs = generate(
        *llama, "a", max_tokens=40, logits_processors=mlx_lm.sample_utils.make_logits_processors(**keywords)
    )
    assert generate(*llama, "a", max_tokens=40, **keywords) == theirs != generate(*llama, "a", max_tokens=40)
    with pytest.raises(MlxSpecError, match="token id in logit_bias"):
        stream_generate(*llama, "a", logit_bias={512: 1})
