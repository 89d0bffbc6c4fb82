"""The tree builder, pruning and prompt lookup, checked against brute force."""

import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import draft
from mlx_spec.drafters import pruning
from mlx_spec.drafters.builder import Candidate, PerDepthScorer, SearchGoal, grow
from mlx_spec.drafters.lookup import NgramIndex
from mlx_spec.drafters.pruning import merge
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from tests.support.trees import path_to

POOL_SIZE = 4
ROOT = 99


def logprobs_after(path, seed):
    """Return the log-probabilities of a drafter that looks at the whole path, as a Weaver does."""
    probabilities = np.random.default_rng([seed, *path]).dirichlet([0.6] * POOL_SIZE)
    return np.log(probabilities + 1e-9)


def prune(root, size, chain=False):
    return pruning.prune(root, DraftRequest(size, max_depth=size - 1, chain=chain), size)


def pool_ids(depths):
    return mx.arange(depths * POOL_SIZE).reshape(depths, POOL_SIZE)


def build(backend, depths, size, seed, exhaustive, per_node=False):
    tokens = []

    def score(step):
        tokens.extend(step.tokens.tolist())
        paths = [list(itertools.compress(tokens, row)) for row in step.parts[0].mask.tolist()]
        assert [len(path) - 1 for path in paths] == step.depths.tolist()
        return mx.array(np.stack([logprobs_after(path, seed) for path in paths]), mx.float32)

    scorer = PerDepthScorer([depths], pool_ids(depths), score)
    if per_node:
        scorer = scorer.per_node()
    (search,) = grow(backend, [SearchGoal(ROOT, size, exhaustive)], scorer)
    return prune(search.read(), size)


def paths_of(tree):
    paths = []
    for node in range(len(tree)):
        paths.append(tuple(tree.tokens[ancestor] for ancestor in path_to(tree.parents, node)))
    return paths


def logprobs_of_all_paths(depths, seed):
    logprobs = {(ROOT,): 0.0}
    for depth in range(depths):
        deepest_paths = [path for path in logprobs if len(path) == depth + 1]
        for path in deepest_paths:
            for column, logprob in enumerate(logprobs_after(path, seed)):
                token = depth * POOL_SIZE + column
                logprobs[*path, token] = logprobs[path] + logprob
    return logprobs


given_any_shape = given(depths=st.integers(1, 4), size=st.integers(2, 64), seed=st.integers(0, 999))


@given_any_shape
def test_the_exact_tree_holds_the_likeliest_paths(backend, depths, size, seed):
    depths = min(depths, size - 1)
    logprobs = logprobs_of_all_paths(depths, seed)
    likeliest = sorted(logprobs, key=logprobs.get, reverse=True)[:size]
    tree = build(backend, depths, size, seed, exhaustive=True)
    assert set(paths_of(tree)) == set(likeliest)
    given_parent = [logprobs[path] - logprobs[path[:-1]] for path in paths_of(tree)[1:]]
    assert tree.logprobs[1:] == pytest.approx(given_parent, abs=1e-5)


@given_any_shape
def test_every_backend_and_both_kinds_of_scorer_build_the_same_tree(cpu, depths, size, seed):
    tree = build(cpu, depths, size, seed, exhaustive=False)
    assert tree == build(Backend(), depths, size, seed, exhaustive=False)
    assert tree == build(cpu, depths, size, seed, exhaustive=False, per_node=True)
    possible_paths = sum(POOL_SIZE**depth for depth in range(depths + 1))
    assert len(set(paths_of(tree))) == len(tree) == min(size, possible_paths)
    assert all(parent < node for node, parent in enumerate(tree.parents))


def test_a_drafter_whose_scores_are_nan_proposes_nothing(backend):
    scorer = PerDepthScorer([3], pool_ids(3), lambda step: mx.full((step.depths.size, POOL_SIZE), mx.nan))
    (search,) = grow(backend, [SearchGoal(root=7, size=9)], scorer)
    assert prune(search.read(), 9).tokens == [7]


def test_a_merged_chain_shares_nodes_and_probability_with_the_drafters_candidates():
    root = Candidate(0, children=[Candidate(1, math.log(0.6)), Candidate(2, math.log(0.4))])
    merge(root, [(2, math.log(0.5)), (3, math.log(0.8))], "lookup")
    tree = prune(root, 9)
    assert tree.tokens == [0, 2, 3, 1]
    assert tree.parents == [-1, 0, 1, 0]
    assert np.exp(tree.logprobs) == pytest.approx([1, 0.7, 0.8, 0.3])
    assert [origin.source for origin in tree.origins[1:]] == ["lookup", "lookup", "drafter"]
    assert [origin.free_probability for origin in tree.origins[1:]] == [0.5, 0.8, 0]
    assert prune(root, 9, chain=True).tokens == [0, 2, 3]


def continuation_by_brute_force(text):
    """Return the token after the best earlier occurrence of the end of `text`, in a list that may be empty."""
    matches = []
    for position in range(2, len(text)):
        for length in range(2, position + 1):
            if text[position - length : position] == text[-length:]:
                matches.append((length, position))
    if not matches:
        return []
    _, position = max(matches)
    return [text[position]]


@given(tokens=st.lists(st.integers(0, 2), max_size=30))
def test_prompt_lookup_follows_the_longest_and_then_the_latest_match(tokens):
    index = NgramIndex()
    for end in range(1, len(tokens) + 1):
        text = tokens[:end]
        assert [token for token, _ in index.continuation(text, 1)] == continuation_by_brute_force(text)


def test_prompt_lookup_alone_drafts_a_chain_or_nothing(llama):
    model, _ = llama
    assert draft(model, [1, 2, 3, 4, 9, 1, 2], 8).tokens == [2, 3, 4, 9, 1, 2, 3, 4]
    assert draft(model, [1, 2, 3], 8).tokens == [3]
