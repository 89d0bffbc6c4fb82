"""Wraps a model, and finds out by trial whether it verifies trees, only chains, or nothing."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.wrapped.cache_views import KVView
from mlx_spec.targets.wrapped.fallback import FallbackTarget
from mlx_spec.targets.wrapped.hooks import Hooks, attach_hooks, pack
from mlx_spec.targets.wrapped.target import WrappedTarget

logger = logging.getLogger(__name__)

# What a model's own code raises when it meets a cache or a shape that it was not written for.
MODEL_ERRORS = (ValueError, TypeError, AttributeError, IndexError, KeyError, RuntimeError, AssertionError)
# Of the logits' spread. A node at a wrong position is off by several times as much.
WIDE_TOLERANCE, NARROW_TOLERANCE = 0.01, 0.06
DECOYS = 8


def wrap(model: Any, backend: Backend, agree: Callable[[bool], bool] = bool) -> WrappedTarget | FallbackTarget:
    """`agree` makes one verdict of those of all the ranks that hold the model."""
    hooks, layers = Hooks(backend), list(getattr(model, "layers", ()))
    matrices = attach_hooks(model, layers, hooks)
    try:
        cache = make_prompt_cache(model)
        model(mx.zeros((1, 3), mx.int32), cache=cache)  # a rehearsal, in which nothing is evaluated
        vocab_size = model(mx.zeros((1, 1), mx.int32), cache=cache).shape[-1]
    except MODEL_ERRORS as error:
        advice = "Try it on another back end, or with mlx-lm"
        raise MlxSpecError(f"mlx-lm's code for this model fails here: {first_line(error)}. {advice}.") from error
    slots = [slot for slot in [*hooks.used, *(m.slot for m in matrices)] if slot.shape[0] >= vocab_size]
    heads = [slot for slot in hooks.used if slot.shape[0] == vocab_size] or slots
    lent = [slots[0], heads[-1]] if slots else []
    pack(matrices, hooks, lent)
    if backend.dtype == mx.float32:
        model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    mx.clear_cache()

    why = "its embedding is of an unknown kind"
    if lent and lent[0].table and lent[1].table:
        lent[1].is_head = True
        hidden = lent[1].shape[1]
        # Gemma 4's drafters were trained on the embedding as its first layer gets it.
        scale = hidden**0.5 if type(model).__module__.rpartition(".")[2].startswith("gemma4") else 1.0
        target = WrappedTarget(
            backend, model, hooks, lent[0].table, lent[1].table, vocab_size, hidden, len(layers), scale
        )
        trees = replace(target, takes_trees=True)
        no_trees = "it has a recurrent or chunked cache"
        if all(isinstance(view, KVView) for view in target.make_cache().states) and not (
            no_trees := _fault(trees, agree)
        ):
            return trees
        if not (why := _fault(target, agree)):
            logger.warning(f"This model verifies chains and not trees, since {no_trees}.")
            return target
    logger.warning(f"This model decodes plainly, since {why}.")
    return FallbackTarget(backend, model)


def _fault(target: WrappedTarget, agree: Callable[[bool], bool]) -> str:
    """Why the target cannot be trusted, if it cannot. It gets a second trial, in case of a near tie of experts."""
    what = "a tree" if target.takes_trees else "a chain that is cut short"
    try:
        if not any(agree(_matches(target, np.random.default_rng(seed).permutation)) for seed in range(2)):
            return f"{what} fails its check against plain decoding"
    except MODEL_ERRORS as error:
        return f"its layers refuse {what} ({first_line(error)})"
    return ""


def _matches(target: WrappedTarget, shuffled: Callable[[int], np.ndarray]) -> bool:
    """Verify a path among decoys, commit it and go on, beside the model on its own caches."""
    tokens = shuffled(target.vocab_size)[: 6 + DECOYS].tolist()
    context, root, path, last, decoys = tokens[:2], tokens[2], tokens[3:5], tokens[5], tokens[6:]
    tree, nodes = Tree.chain([root, *path, *decoys[:2]]), [0, 1, 2]
    if target.takes_trees:  # the path's rows come last, far from its depths
        tree = Tree([root, *decoys, *path], [-1, *[0] * (DECOYS + 1), DECOYS + 1], [0.0] * (DECOYS + 3))
        nodes = [0, DECOYS + 1, DECOYS + 2]
    cache, ours = target.make_cache(), []
    for part, kept in ((Tree.chain(context), [0, 1]), (tree, nodes), (Tree.chain([last]), [0])):
        ours.append(target.verify([VerifyInput(cache, part, len(part))])[0].logits[mx.array(kept)])
        cache.commit(kept)
    stock = target.make_prompt_cache()
    theirs = [target.model(mx.array([part]), cache=stock)[0] for part in (context, [root, *path], [last])]
    actual, expected = (mx.concatenate(parts).astype(mx.float32) for parts in (ours, theirs))
    tolerance = WIDE_TOLERANCE if target.backend.dtype == mx.float32 else NARROW_TOLERANCE
    return bool(mx.all((actual - expected).std(axis=1) <= tolerance * expected.std(axis=1)))
