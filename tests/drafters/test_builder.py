import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import draft
from mlx_spec.drafters import pruning
from mlx_spec.drafters.builder import Candidate, PerDepthScorer, grow
from mlx_spec.drafters.lookup import NgramIndex
from mlx_spec.drafters.pruning import merge
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from tests.support.trees import path_to

POOL = 4


def logprobs_after(path, seed):
    """A drafter whose distribution depends on the whole path, as a Weaver's does."""
    return np.log(np.random.default_rng([seed, *path]).dirichlet([0.6] * POOL) + 1e-9)


def prune(root, size, **wanted):
    return pruning.prune(root, DraftRequest(size, size - 1, **wanted), size)


def build(backend, depths, size, seed, exact, stepwise=False):
    tokens = []

    def score(wave):
        tokens.extend(wave.tokens.tolist())
        paths = [list(itertools.compress(tokens, row)) for row in wave.mask.tolist()]
        assert [len(path) - 1 for path in paths] == wave.depths.tolist()
        return mx.array(np.stack([logprobs_after(path, seed) for path in paths]), mx.float32)

    drafter = PerDepthScorer(mx.arange(depths * POOL).reshape(depths, POOL), score)
    return prune(grow(backend, 99, drafter.per_node() if stepwise else drafter, size, exact, chain=False), size)


def paths_of(tree):
    return [tuple(tree.tokens[n] for n in path_to(tree.parents, node)) for node in range(len(tree))]


shapes = given(depths=st.integers(1, 4), size=st.integers(2, 64), seed=st.integers(0, 999))


@shapes
def test_the_exact_tree_holds_the_likeliest_paths(backend, depths, size, seed):
    depths = min(depths, size - 1)
    scores = {(99,): 0.0}
    for depth in range(depths):
        for path in [path for path in scores if len(path) == depth + 1]:
            for choice, logprob in enumerate(logprobs_after(path, seed)):
                scores[*path, depth * POOL + choice] = scores[path] + logprob
    tree = build(backend, depths, size, seed, exact=True)
    assert set(paths_of(tree)) == set(sorted(scores, key=scores.get, reverse=True)[:size])
    assert tree.logprobs[1:] == pytest.approx([scores[p] - scores[p[:-1]] for p in paths_of(tree)[1:]], abs=1e-5)


@shapes
def test_every_back_end_builds_the_same_tree(cpu, depths, size, seed):
    tree = build(cpu, depths, size, seed, exact=False)
    assert tree == build(Backend(), depths, size, seed, exact=False)
    assert tree == build(cpu, depths, size, seed, exact=False, stepwise=True)
    assert len(set(paths_of(tree))) == len(tree) == min(size, sum(POOL**d for d in range(depths + 1)))
    assert all(parent < node for node, parent in enumerate(tree.parents))


def test_a_drafter_that_overflows_proposes_nothing(backend):
    root = grow(
        backend,
        7,
        PerDepthScorer(mx.arange(12).reshape(3, 4), lambda w: mx.full((w.depths.size, 4), mx.nan)),
        9,
        False,
        False,
    )
    assert prune(root, 9).tokens == [7]


def test_a_merged_chain_shares_nodes_and_probability():
    root = Candidate(0, children=[Candidate(1, math.log(0.6)), Candidate(2, math.log(0.4))])
    merge(root, [(2, math.log(0.5)), (3, math.log(0.8))], "lookup")
    tree = prune(root, 9)
    assert (tree.tokens, tree.parents) == ([0, 2, 3, 1], [-1, 0, 1, 0])
    assert np.exp(tree.logprobs) == pytest.approx([1, 0.7, 0.8, 0.3])
    assert [origin[:2] for origin in tree.origins[1:]] == [("lookup", 0.5), ("lookup", 0.8), ("drafter", 0)]
    assert prune(root, 9, chain=True).tokens == [0, 2, 3]


@given(tokens=st.lists(st.integers(0, 2), max_size=30))
def test_lookup_follows_the_longest_and_then_the_latest_match(tokens):
    lookup = NgramIndex()
    for end in range(1, len(tokens) + 1):
        text = tokens[:end]
        matches = [(n, p) for p in range(2, end) for n in range(2, p + 1) if text[p - n : p] == text[-n:]]
        expected = [text[max(matches)[1]]] if matches else []
        assert [token for token, _ in lookup.continuation(text, 1)] == expected


def test_lookup_alone_drafts_a_chain(llama):
    assert draft(llama[0], [1, 2, 3, 4, 9, 1, 2], 8).tokens == [2, 3, 4, 9, 1, 2, 3, 4]
    assert draft(llama[0], [1, 2, 3], 8).tokens == [3]
