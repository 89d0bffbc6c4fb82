"""`sampling_rules="vllm"`, against NumPy versions of the rules of Transformers and vLLM."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import stream_generate
from mlx_spec.engine.penalties import Penalties
from mlx_spec.kernels.sampling import SamplingParams, filter_logits, top_k, with_temperature_first
from tests.support.models import assert_same_bits
from tests.support.trees import with_oracle

PROMPT = [5, 6, 7, 5, 6, 7]


def publishers_distribution(logits, temperature, k, p, min_p):
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    order = np.argsort(-weights)[: k or None]
    ranked = weights[order] / weights[order].sum()
    order = order[(np.cumsum(ranked) - ranked < p) & (ranked >= min_p * ranked[0])]
    kept = np.zeros_like(weights)
    kept[order] = weights[order]
    return kept / kept.sum()


@given(
    seed=st.integers(0, 999),
    temperature=st.sampled_from([0.2, 0.7, 1.0, 1.5]),
    k=st.sampled_from([0, 1, 5, 20, 999]),
    p=st.sampled_from([0.3, 0.8, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
)
def test_the_temperature_and_top_k_come_before_top_p(seed, temperature, k, p, min_p):
    logits = np.random.default_rng(seed).normal(size=100).astype(np.float32)
    scaled, sampling = with_temperature_first(mx.array(logits)[None], SamplingParams(temperature, p, k, min_p), top_k)
    ours = mx.softmax(filter_logits(scaled, sampling) / sampling.temperature)[0]
    np.testing.assert_allclose(ours, publishers_distribution(logits, temperature, k, p, min_p), atol=1e-5)


def test_only_mlx_lms_rules_sample_outside_the_publishers_nucleus(llama):
    def count_outside(rules):
        options = {"temperature": 0.3, "top_k": 20, "top_p": 0.8, "seed": 1, "sampling_rules": rules}
        responses = stream_generate(*llama, PROMPT, 150, logit_bias={llama[1].eos_token_id: -99}, **options)
        return sum(publishers_distribution(np.array(r.logprobs), 0.3, 20, 0.801, 0)[r.token] == 0 for r in responses)

    assert count_outside("vllm") == 0 < count_outside("mlx-lm")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 3}], ids=str)
def test_the_penalties_count_the_whole_reply_and_nothing_else_also_while_drafting(llama, sampling):
    model, tokenizer = llama
    options = {"sampling_rules": "vllm", "logit_bias": {5: 4.0, 9: 6.0, tokenizer.eos_token_id: -99}, **sampling}

    def penalize(tokens, logits):
        for token, count in Counter(tokens.tolist()[len(PROMPT) :]).items():
            logits = logits.at[:, token].subtract(1.5 + 0.25 * count)
        return logits

    def tokens_of(model, **more):
        return [response.token for response in stream_generate(model, tokenizer, PROMPT, 60, **options, **more)]

    expected = tokens_of(model, tree_size=1, logits_processors=[penalize])
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.25}
    assert tokens_of(with_oracle(model, PROMPT + expected), tree_size=8, **penalties) == expected != tokens_of(model)


@pytest.mark.parametrize("kind", ["repetition", "presence", "frequency"])
@pytest.mark.parametrize("context_size", [0, 100])
def test_a_penalty_gives_a_node_the_bits_of_plain_decoding(kind, context_size):
    penalties = Penalties(**{f"{kind}_penalty": 0.3, f"{kind}_context_size": context_size})
    logits = mx.random.normal((1, 64), key=mx.random.key(0))
    history = list(range(64)) * 3
    path = list(range(64))
    assert_same_bits(penalties.apply(logits, history, [path]), penalties.apply(logits, history + path, [[]]))
