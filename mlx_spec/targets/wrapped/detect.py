"""Wraps a model, and finds out by self-tests whether it can verify trees, only chains, or no draft at all."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import MlxSpecError, NaNError, first_line
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.wrapped.cache_views import KVView
from mlx_spec.targets.wrapped.fallback import FallbackTarget
from mlx_spec.targets.wrapped.hooks import Hooks, MatrixState, attach_hooks, pack_matrices
from mlx_spec.targets.wrapped.target import WrappedTarget

logger = logging.getLogger(__name__)

# A model's own code raises these when it meets a cache or a shape that it was not written for.
MODEL_ERRORS = (ValueError, TypeError, AttributeError, IndexError, KeyError, RuntimeError, AssertionError)
# The self-test allows this much error, as a share of the standard deviation of the logits.
# A node at a wrong position is off by several times as much.
TOLERANCE_32_BITS = 0.01
TOLERANCE_16_BITS = 0.06
# A model that fails is tested on a second input, in case two experts were almost tied on the first.
SELF_TEST_SEEDS = (0, 1)
REJECTED_NODES = 8  # in the self-test's tree


def wrap(model: nn.Module, backend: Backend, agree: Callable[[bool], bool] = bool) -> WrappedTarget | FallbackTarget:
    """Return the most capable target that passes its self-test, and log a warning unless it verifies trees.

    Args:
        model: A model as mlx-lm loads it. It is changed in place: its modules get hooks, and most of its matrices move
            to the backend.
        backend: The backend whose matmul replaces MLX's built-in one.
        agree: For a model that is split over ranks, turns this rank's self-test result into the result of all ranks.
    """
    hooks = Hooks(backend)
    layers = list(getattr(model, "layers", ()))
    matrix_modules = attach_hooks(model, layers, hooks)
    vocab_size = _dry_run(model)
    embedding_and_head = _find_embedding_and_head(matrix_modules, hooks.dry_run_calls, vocab_size)
    pack_matrices(matrix_modules, hooks, shared_with_drafter=embedding_and_head)
    if backend.dtype == mx.float32:
        model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    mx.clear_cache()

    if not embedding_and_head:
        return _fall_back(model, backend, "its embedding is of an unknown kind")
    embedding, head = embedding_and_head
    assert embedding.table is not None and head.table is not None
    head.is_head = True
    hidden_size = head.shape[1]
    chain_target = WrappedTarget(
        backend=backend,
        model=model,
        hooks=hooks,
        embedding=embedding.table,
        head=head.table,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        num_layers=len(layers),
        embedding_scale=_embedding_scale(model, hidden_size),
    )
    return _choose_target(chain_target, agree)


def _dry_run(model: nn.Module) -> int:
    """Let the hooks observe a prefill and a decoding step, and return the vocabulary size. Nothing is evaluated."""
    try:
        cache = make_prompt_cache(model)
        model(mx.zeros((1, 3), mx.int32), cache=cache)
        return model(mx.zeros((1, 1), mx.int32), cache=cache).shape[-1]
    except MODEL_ERRORS as error:
        advice = "Try it on another backend, or with mlx-lm"
        raise MlxSpecError(f"mlx-lm's code for this model fails here: {first_line(error)}. {advice}.") from error


def _find_embedding_and_head(
    matrix_modules: Sequence[nn.Module], calls: Sequence[MatrixState], vocab_size: int
) -> list[MatrixState]:
    """Return the embedding and the head, or an empty list if no matrix has a row for each token.

    Architectures name the two differently, so they are found by shape and by order: the embedding is the first such
    matrix that the dry run called, and the head is the last. A matrix that was never called is the second choice.
    """
    all_matrices = [module.matrix_state for module in matrix_modules]
    candidates = [matrix for matrix in [*calls, *all_matrices] if matrix.shape[0] >= vocab_size]
    if not candidates:
        return []
    called_heads = [matrix for matrix in calls if matrix.shape[0] == vocab_size]
    head = called_heads[-1] if called_heads else candidates[-1]
    return [candidates[0], head]


def _embedding_scale(model: nn.Module, hidden_size: int) -> float:
    """Return the factor by which published drafters expect this model's embedding to be multiplied."""
    architecture = type(model).__module__.rpartition(".")[2]
    # Gemma 4's drafters were trained on the scaled embedding that its first layer gets.
    return hidden_size**0.5 if architecture.startswith("gemma4") else 1.0


def _choose_target(chain_target: WrappedTarget, agree: Callable[[bool], bool]) -> WrappedTarget | FallbackTarget:
    """Try trees, then chains, and fall back to plain decoding if both fail."""
    if all(isinstance(view, KVView) for view in chain_target.make_cache().states):
        tree_target = replace(chain_target, verifies_trees=True)
        tree_failure = _self_test(tree_target, agree)
        if tree_failure is None:
            return tree_target
    else:
        tree_failure = "it has a recurrent or chunked cache"

    chain_failure = _self_test(chain_target, agree)
    if chain_failure is None:
        logger.warning(f"This model verifies chains and not trees, since {tree_failure}.")
        return chain_target
    return _fall_back(chain_target.model, chain_target.backend, chain_failure)


def _fall_back(model: nn.Module, backend: Backend, reason: str) -> FallbackTarget:
    if mx.isnan(model(mx.array([[1, 2, 3]]), cache=make_prompt_cache(model))).all():
        raise NaNError
    logger.warning(f"This model decodes plainly, since {reason}.")
    return FallbackTarget(backend, model)


def _self_test(target: WrappedTarget, agree: Callable[[bool], bool]) -> str | None:
    """Return the reason why the target cannot be trusted, or None if it can."""
    draft_kind = "a tree" if target.verifies_trees else "a chain that is cut short"
    try:
        if any(agree(_matches_plain_decoding(target, seed)) for seed in SELF_TEST_SEEDS):
            return None
    except MODEL_ERRORS as error:
        return f"its layers refuse {draft_kind} ({first_line(error)})"
    return f"{draft_kind} fails its check against plain decoding"


def _matches_plain_decoding(target: WrappedTarget, seed: int) -> bool:
    """Return whether three passes of the target give the logits that the model gives on mlx-lm's own caches.

    The passes are a prompt, a draft that is only partly accepted, and one more token, which tests the commit.
    """
    tokens = np.random.default_rng(seed).permutation(target.vocab_size)[: 6 + REJECTED_NODES].tolist()
    prompt = tokens[:2]
    accepted = tokens[2:5]
    next_token = tokens[5]
    rejected = tokens[6:]
    draft, accepted_nodes = _self_test_draft(accepted, rejected, target.verifies_trees)
    passes = [(Tree.chain(prompt), [0, 1]), (draft, accepted_nodes), (Tree.chain([next_token]), [0])]

    cache = target.make_cache()
    our_logits = []
    for tree, path in passes:
        (output,) = target.verify([VerifyInput(cache, tree, scored=len(tree))])
        our_logits.append(output.logits[mx.array(path)])
        cache.commit(path)

    mlx_lm_cache = target.make_prompt_cache()
    plain_logits = []
    for chunk in (prompt, accepted, [next_token]):
        plain_logits.append(target.model(mx.array([chunk]), cache=mlx_lm_cache)[0])

    actual = mx.concatenate(our_logits).astype(mx.float32)
    expected = mx.concatenate(plain_logits).astype(mx.float32)
    tolerance = TOLERANCE_32_BITS if target.backend.dtype == mx.float32 else TOLERANCE_16_BITS
    return bool(mx.all((actual - expected).std(axis=1) <= tolerance * expected.std(axis=1)))


def _self_test_draft(accepted: list[int], rejected: list[int], as_tree: bool) -> tuple[Tree, list[int]]:
    """Return a draft that holds three `accepted` tokens among rejected ones, and the nodes of those three."""
    if not as_tree:
        return Tree.chain([*accepted, *rejected[:2]]), [0, 1, 2]
    # The rejected nodes are children of the root, and come first. The accepted nodes' rows are then far from their
    # depths, which exposes a model that takes its positions from the row numbers.
    root, child, grandchild = accepted
    child_node = 1 + len(rejected)
    tokens = [root, *rejected, child, grandchild]
    parents = [-1] + [0] * len(rejected) + [0, child_node]
    return Tree(tokens, parents, logprobs=[0.0] * len(tokens)), [0, child_node, child_node + 1]
