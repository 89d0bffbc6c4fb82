"""The n-gram cache: its tables against plain counting, its mixing, and what it saves across requests."""

import random
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import batch_generate, draft, load, stream_generate
from mlx_spec.engine.ngrams import cache as cache_module
from mlx_spec.engine.ngrams.cache import NgramCache
from mlx_spec.engine.ngrams.lookup import KnownText, Lookup
from mlx_spec.engine.ngrams.mixing import MixingWeights
from mlx_spec.engine.ngrams.table import LEAST_SHARE, ORDERS, NgramTable, context_hashes, context_of
from mlx_spec.engine.tree_size.policy import TreeSizePolicy
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import resolve
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.sampling import SamplingParams, gumbel
from mlx_spec.prompting.prompt import prepare
from tests.msl.read_backs import recording_read_backs
from tests.support.models import EOS, FIXTURES, HYBRID

ENDLESS = {"logit_bias": {EOS: -99}}
TEXTS = st.lists(st.sampled_from([0, 1, 2, 248_319]), max_size=70)


def hashes_after(tokens):
    return list(context_hashes(context_of(tokens)))


@given(text=TEXTS)
def test_a_table_has_the_counts_of_its_text(text):
    table = NgramTable.of_texts(text)
    padded = [None] * ORDERS[-1] + text
    for end in range(len(text) + 1):
        for order, context_hash in zip(ORDERS, hashes_after(text[:end]), strict=True):
            context = padded[: ORDERS[-1] + end][-order:]
            after = Counter(token for at, token in enumerate(text) if padded[: ORDERS[-1] + at][-order:] == context)
            listed = {token: count for token, count in after.items() if count >= LEAST_SHARE * after.total()}
            assert table.get(context_hash) == ((after.total(), listed) if after else None)


def learned(cache, prompt, reply):
    lookup = Lookup(cache, KnownText(prompt), SamplingParams())
    for token in reply:
        lookup.learn(token, 0, [token, 5, 6, 7, 8], [0.4, 0.2, 0.1, 0.1, 0.1])
    return lookup.scored_reply()


@given(prompt=TEXTS, reply=TEXTS.filter(bool))
def test_the_dicts_the_table_and_a_stored_reply_hold_the_same(prompt, reply):
    recent, rebuilt, read = NgramCache(), NgramCache(), NgramCache()
    read.add_replies([learned(recent, prompt, reply)])
    learned(rebuilt, prompt, reply)
    rebuilt.add_replies([])
    for end in range(len(reply)):
        for context_hash in hashes_after(prompt + reply[:end]):
            (count, weights), nothing, _ = recent.followers(context_hash)
            assert nothing is None
            for cache in (rebuilt, read):
                nothing, (table_count, table_weights), _ = cache.followers(context_hash)
                assert nothing is None and table_count == pytest.approx(count, rel=0.02)
                assert table_weights == pytest.approx({token: weights[token] for token in table_weights}, rel=0.03)
                assert {token for token in weights if weights[token] > 1.1 * LEAST_SHARE * count} <= set(table_weights)


def test_the_cache_keeps_only_the_latest_tokens(monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_TOKENS", 100)
    monkeypatch.setattr(cache_module, "MAX_RECENT_TOKENS", 30)
    cache = NgramCache()
    text = list(range(10, 1020))
    learned(cache, text[:10], text[10:])
    known = [end for end in range(len(text)) if any(cache.followers(hashes_after(text[:end])[0]))]
    assert known == list(range(len(text) - 110, len(text)))


@given(seed=st.integers(-(2**70), 2**70), position=st.integers(0, 10**6), token=st.integers(0, 300_000))
def test_the_noise_on_the_host_is_the_one_that_the_target_samples_with(seed, position, token):
    sampling = SamplingParams(1.0, seed=seed)
    expected = gumbel(mx.array([[token]]), sampling.keys([position])).item()
    assert sampling.noise(position, [token])[token] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("order", [0, 3, 6])
def test_the_weights_follow_whichever_source_has_lately_been_right(order):
    mixing = MixingWeights()
    rng = random.Random(0)
    for right in (1, 2, 1):  # the drafter's token, the cache's, and the drafter's again
        for _ in range(80):
            mixture = mixing.mix({1: 0.6, 3: 0.2}, {2: 0.6, 4: 0.2}, order)
            mixture.learn(right if rng.random() < 0.8 else 9)
        assert mixture.probabilities[right] > 0.5
        assert mixture.probabilities[3 - right] < 0.2


def test_a_draft_is_a_tree_in_which_the_longest_match_leads(tiny):
    tree = draft(load(tiny())[0], [7, 2, 50, 9, 8, 1, 2, 3, 4, 9, 8, 1, 2], 32)
    assert [tree.tokens[child] for child in tree.children(0)] == [3, 50]
    assert tree.tokens[:4] == [2, 3, 4, 9]
    assert draft(load(tiny())[0], [1, 2, 3], 8).tokens == [3]


def reply(model, tokenizer, prompt, **options):
    responses = list(stream_generate(model, tokenizer, prompt, 60, **{"tree_size": 8, **ENDLESS, **options}))
    return [each.token for each in responses], sum(each.from_draft for each in responses) / len(responses)


@pytest.mark.parametrize("overlaps", [False, True], ids=["cpu", "as on a gpu"])
@pytest.mark.parametrize("drafter", [None, FIXTURES / "uzu_bundle"], ids=["alone", "useless drafter"])
@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 3.0},
        {"temperature": 1.0, "seed": 1},
        {"json_schema": {"type": "string", "minLength": 200}, "temperature": 1, "seed": 2},
    ],
    ids=["greedy", "sampled", "grammar"],
)
def test_a_request_that_was_answered_before_comes_from_drafts_and_keeps_its_text(drafter, options, overlaps):
    model, tokenizer = load(HYBRID, drafter=drafter, precise=True)
    model.target.backend.overlaps_python = overlaps
    prompt = list(range(40, 80))
    expected, _ = reply(model, tokenizer, prompt, **options, tree_size=1)
    first, second = (reply(model, tokenizer, prompt, **options) for _ in range(2))
    assert first[0] == second[0] == expected and len(expected) > 30
    assert first[1] < 0.5 and second[1] >= 0.8


def test_a_batch_learns_and_drafts_too(tiny):
    model, tokenizer = load(tiny())
    prompts = [[token] * 9 for token in range(3)]
    options = {"temperature": 1.0, "seed": 1, **ENDLESS}
    expected = [reply(model, tokenizer, prompt, **options, tree_size=1)[0] for prompt in prompts]
    results = [
        batch_generate(model, tokenizer, prompts, None, 60, False, False, True, tree_size=8, **options)
        for _ in range(2)
    ]
    assert results[0].token_ids == results[1].token_ids == expected
    assert results[1].stats.generation_steps < results[0].stats.generation_steps / 3


def test_a_saturated_batch_teaches_the_cache_nothing_but_its_replies_are_whole(tiny, monkeypatch):
    monkeypatch.setattr(TreeSizePolicy, "is_saturated", True)
    monkeypatch.setattr(TreeSizePolicy, "needs_tree", False)
    model, tokenizer = load(tiny())
    options = resolve(model, tokenizer, {"max_tokens": 12, "temperature": 1.0, "seed": 1, **ENDLESS})
    request = Request(prepare([5] * 9, options), options)
    tokens = [response.token for response in run_alone(request)]
    assert not any(model.ngrams.followers(hashes_after([5] * 9 + tokens[:4])[2]))
    model.ngrams.add_replies([request.scored_reply()])
    assert draft(model, [5] * 9 + tokens[:4], 2).tokens == tokens[3:5]


def test_a_token_that_was_only_likely_is_drafted(tiny):
    model, tokenizer = load(tiny())
    (first, second) = stream_generate(model, tokenizer, [9] * 40, 2, tree_size=8)
    likeliest = np.argsort(-np.array(second.logprobs))[:5].tolist()
    tree = draft(model, [300, first.token], 6)
    assert set(likeliest) >= {tree.tokens[child] for child in tree.children(0)} > {second.token}


def test_what_would_follow_a_rejected_node_is_learned_within_a_limit(tiny, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_REJECTED_CONTEXTS", 60)
    model, tokenizer = load(tiny())
    (first,) = stream_generate(model, tokenizer, [9] * 40, 1, tree_size=1)
    wrong = [first.token, 300, 301]
    (after_wrong,) = stream_generate(model, tokenizer, [9] * 40 + wrong[:2], 1, tree_size=1)
    settings = replace(resolve(model, tokenizer, {"max_tokens": 4, "tree_size": 4}).settings, prediction=wrong)
    options = replace(resolve(model, tokenizer), settings=settings, policy_history=None)
    responses = list(run_alone(Request(prepare([9] * 40, options), options)))
    assert responses[1].token != 300 and responses[1]._sampled.tree.child(0, 300) is not None
    _, _, (_, weights) = model.ngrams.followers(hashes_after([9, *wrong[:2]])[2])
    assert weights[after_wrong.token] == pytest.approx(mx.exp(after_wrong.logprobs.max()).item(), rel=0.01)
    for seed in range(3):
        reply(model, tokenizer, list(range(300)), temperature=2.0, seed=seed)
    assert 30 <= len(model.ngrams._rejected) <= 60


def test_rejection_sampling_neither_reads_nor_teaches_the_cache(tiny):
    model, tokenizer = load(tiny(), drafter=tiny("llama", 8))
    options = {"temperature": 1.0, "seed": 1}
    first, _ = reply(model, tokenizer, [5] * 40, acceptance="rejection", **options)
    assert not any(model.ngrams.followers(hashes_after([5] * 40)[0]))
    reply(model, tokenizer, [5] * 40, **options)
    assert reply(model, tokenizer, [5] * 40, acceptance="rejection", **options)[0] == first


def test_it_can_be_switched_off_and_never_learns_a_prompt(tiny):
    model, tokenizer = load(tiny())
    options = {"temperature": 2.0, "seed": 1}
    switched_off = replace(model, lookup=False)
    assert [reply(switched_off, tokenizer, [5] * 9, **options)[1] for _ in range(2)] == [0, 0]
    reply(model, tokenizer, [100, 101, 102, 103, 104], **options)
    assert not any(model.ngrams.followers(hashes_after([100, 101, 102])[2]))


def test_it_adds_no_read_back():
    counts = []
    for lookup in (False, True):
        model, tokenizer = load(HYBRID, drafter=FIXTURES / "uzu_bundle", backend="mlx", precise=True, lookup=lookup)
        model.target.backend.overlaps_python = True
        responses = stream_generate(model, tokenizer, [1, 2, 3], 30, tree_size=6, temperature=2.0, seed=1, **ENDLESS)
        next(responses)
        with recording_read_backs() as recorded:
            *_, last = (next(responses) for _ in range(20))
        counts.append(len(recorded) / last.stats.passes)
    assert counts[0] == counts[1] == 2
