"""The wrapper against stock mlx-lm, which decodes each path a token at a time."""

import copy
import importlib
import logging

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.select import select_backend
from mlx_spec.targets.build import build_target
from mlx_spec.targets.caches import PerLayerCache
from mlx_spec.targets.wrapped import cache_views
from mlx_spec.targets.wrapped.fallback import FallbackTarget
from mlx_spec.targets.wrapped.target import WrappedCache, WrappedTarget
from tests.support.architectures import CHAINS, TREES, config_of
from tests.support.models import random_model
from tests.support.trees import path_to


def pair_of(kind, bits=None, **quantization):
    stock, ours = (random_model(config_of(kind)) for _ in range(2))
    for model in (stock, ours) if bits else ():
        nn.quantize(model, 32, bits, **quantization)
    return stock, build_target(ours, select_backend("auto", mx.float32, precise=True))


def assert_rounds_match(stock, target, parents, kept):
    rng, cache, theirs = np.random.default_rng(0), target.make_cache(), make_prompt_cache(stock)
    prompt = rng.integers(0, 500, 4).tolist()
    target.verify([VerifyInput(cache, Tree.chain(prompt), 0)])
    cache.commit(range(4))
    stock(mx.array([prompt]), cache=theirs)
    for path in kept:
        tokens = rng.permutation(500)[: len(parents)].tolist()
        (verified,) = target.verify([VerifyInput(cache, Tree(tokens, parents, [0.0] * len(parents)), len(parents))])
        cache.commit(path)
        after = {-1: theirs}
        for node, parent in enumerate(parents):
            after[node] = copy.deepcopy(after[parent])
            expected = np.array(stock(mx.array([[tokens[node]]]), cache=after[node])[0, 0])
            np.testing.assert_allclose(np.array(verified.logits[node]), expected, atol=2e-3 * expected.std())
        theirs = after[path[-1]]


PARENTS = [-1, 0, 0, 2, 1, 3, 3]
PATHS = [path_to(PARENTS, node) for node in (6, 4, 0, 5)]


@pytest.fixture(autouse=True)
def little_slack(monkeypatch):
    monkeypatch.setattr(cache_views, "SLACK", 2)


@pytest.mark.parametrize("kind", TREES)
def test_trees_are_verified_and_committed_beyond_a_full_window(kind):
    stock, target = pair_of(kind)
    assert isinstance(target, WrappedTarget) and target.takes_trees
    assert_rounds_match(stock, target, PARENTS, PATHS)


@pytest.mark.parametrize("kind", CHAINS)
def test_the_others_verify_chains_roll_back_and_say_why(kind, caplog):
    stock, target = pair_of(kind)
    assert isinstance(target, WrappedTarget) and not target.takes_trees
    assert ("fails its check" if kind.startswith("gpt") else "chains and not trees") in caplog.text
    assert_rounds_match(stock, target, [-1, 0, 1, 2], [[0, 1], [0], [0, 1, 2, 3], [0, 1, 2]])


@pytest.mark.parametrize(("kind", "mode"), [("gpt_oss", "mxfp4"), ("gemma4", "affine"), ("kimi_k25", "affine")])
def test_quantised(kind, mode):
    wide = {"class_predicate": lambda _, module: hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0}
    assert_rounds_match(*pair_of(kind, 4, mode=mode, **wide), PARENTS, PATHS)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4", "kimi_k25", "qwen3_moe", "gpt2", "nemotron_h"])
def test_the_self_check_gives_the_same_verdict_in_16_bits(kind, dtype):
    model = random_model(config_of(kind))
    model.set_dtype(dtype)
    # On a CPU, MLX multiplies experts in 16 bits only if they are quantised.
    nn.quantize(
        model,
        32,
        8,
        class_predicate=lambda path, module: "Switch" in type(module).__name__ and hasattr(module, "to_quantized"),
    )
    assert build_target(model, Backend(dtype)).takes_trees == (kind in TREES)


def test_the_required_architectures_are_among_at_least_forty():
    assert len(TREES) >= 40
    assert {"gpt_oss", "gemma4", "kimi_k25", "deepseek_v3", "ministral3", "mixtral", "qwen3_moe"} <= set(TREES)


def test_a_tree_never_straddles_a_step_in_the_scaling_of_queries():
    cache = pair_of("ministral3")[1].make_cache()
    answers = []
    for cache.length in (4080, 4090, 4096):
        answers.append(cache.may_branch(8))
    assert answers == [True, False, True]


def test_a_model_that_cannot_roll_back_decodes_plainly_and_says_why(monkeypatch, caplog):
    monkeypatch.setattr(WrappedCache, "commit", PerLayerCache.commit)
    assert isinstance(pair_of("lfm2")[1], FallbackTarget)
    assert [r.levelno for r in caplog.records if "decodes plainly, since a chain" in r.message] == [logging.WARNING]


def test_no_class_or_global_of_mlx_lm_is_changed():
    modules = [importlib.import_module(f"mlx_lm.models.{name}") for name in ("gpt_oss", "base", "cache", "rope_utils")]

    def everything():
        owners = [*modules, nn.Linear, nn.Embedding, nn.RoPE, nn.Module]
        owners += [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        return [{name: value for name, value in vars(owner).items() if name != "__slotnames__"} for owner in owners]

    before, tokens = everything(), mx.array([[1, 2, 3]])
    expected = random_model(config_of("gpt_oss"))(tokens)
    stock, target = pair_of("gpt_oss")
    assert_rounds_match(stock, target, PARENTS, PATHS[:1])
    assert everything() == before
    assert mx.array_equal(stock(tokens), expected)
