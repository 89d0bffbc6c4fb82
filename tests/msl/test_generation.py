"""Whole replies through the metal backend."""

from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import draft, load, stream_generate
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.library import MetalLibrary
from tests.msl.kernels.common import slow
from tests.msl.read_backs import recording_read_backs
from tests.support.golden import target_of
from tests.support.mac import M2, M3_MAX, stand_in_compiler, stop_tracing_launches
from tests.support.metal import CHIPS, UseEveryKernel, compiler, use_autotuner
from tests.support.models import FIXTURES, HYBRID
from tests.support.trees import with_oracle

pytestmark = pytest.mark.metal

PROMPT = list(range(70, 79))
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 2}


@pytest.fixture
def on_metal(monkeypatch):
    """Give a function that loads a model with every kernel in use, and also returns the set of the sources that ran.

    The matmul has many specializations to compile. A test that is about something else can use its stand-in.
    """

    def load_on(chip, *arguments, stand_in_matmul=False, **options):
        compile_kernel = compiler()
        used = set()
        if stand_in_matmul:
            stop_tracing_launches(monkeypatch.setattr)

        def recording(**source):
            used.add(source["name"].removeprefix("mlx_spec_"))
            if stand_in_matmul and source["name"].startswith("mlx_spec_matmul"):
                return stand_in_compiler(**source)
            return compile_kernel(**source)

        def backend(dtype, precise, exact):
            return MetalBackend(MetalLibrary(recording), UseEveryKernel(), chip, dtype, precise, exact)

        with monkeypatch.context() as patch:
            use_autotuner(patch, SimpleNamespace(backend=backend))
            return *load(*arguments, **options), used

    return load_on


def tokens(model, tokenizer, count, **options):
    return [response.token for response in stream_generate(model, tokenizer, PROMPT, count, **options)]


def test_the_hybrid_with_dflash_and_weaver(on_metal):
    options = {"drafter": FIXTURES / "uzu_bundle", "bits": 4, "precise": True}
    model, tokenizer, used = on_metal(CHIPS[0], HYBRID, **options)
    reference, _ = load(HYBRID, backend="mlx", **options)
    expected = tokens(reference, tokenizer, 12, tree_size=1, **SAMPLED)
    assert model.backend == "metal"
    assert tokens(model, tokenizer, 5, tree_size=8, **SAMPLED) == expected[:5]
    assert used == {
        *("attention_prepare", "attention_split", "attention_merge", "attention_short", "delta_tree"),
        *("matmul_prepare", "matmul_simd", "embed", "top_k", "gumbel", "rescore", "grow", "sample", "matmul_vector"),
    }
    drafted = list(
        stream_generate(with_oracle(model, PROMPT + expected), tokenizer, PROMPT, 12, tree_size=8, **SAMPLED)
    )
    assert [response.token for response in drafted] == expected
    assert drafted[-1].stats.tokens_per_pass > 2


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_a_llama(on_metal, tiny, chip):
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):  # without it, float32 does not get the tensor operations
        model, tokenizer, used = on_metal(chip, tiny())
    expected = tokens(*load(tiny(), backend="mlx"), 24, tree_size=1)
    oracle = with_oracle(model, PROMPT + expected, 0.3)
    size = model.target.backend.first_draft_budget
    assert tokens(oracle, tokenizer, 8) == expected[:8]  # at the sizes that the timings choose
    drafted = list(stream_generate(oracle, tokenizer, PROMPT, 24, tree_size=size))
    assert [response.token for response in drafted] == expected
    assert 2 < drafted[-1].stats.passes < 15
    assert ("matmul_tensor" in used) == chip.has_tensor_operations


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        *((name, CHIPS[0]) for name in ("speculators_dflash", "dspark", "dflash2", "target_qwen3_5")),
        ("gemma4_assistant_centroids", CHIPS[0]),
        *(slow(name, CHIPS[0]) for name in ("dspine", "jetspec", "eagle3_speculators_normed", "target_nemotron_h")),
        *(slow(name, chip) for name in ("gemma4_assistant", "target_qwen4_moe") for chip in CHIPS),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_kind_of_drafter_proposes_what_it_does_without_the_kernels(on_metal, name, chip):
    options = {"drafter": FIXTURES / name, "precise": True}
    model, _, _ = on_metal(chip, target_of(name), stand_in_matmul=True, **options)
    reference, _ = load(target_of(name), backend="mlx", **options)
    actual = draft(model, PROMPT * 2, 5)
    expected = draft(reference, PROMPT * 2, 5)
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def test_a_wrapped_model_in_bfloat16_gets_our_matmul(on_metal, tiny):
    model, tokenizer, used = on_metal(CHIPS[0], tiny("cohere2", dtype=mx.bfloat16, sharpness=4))
    expected = tokens(model, tokenizer, 6, tree_size=1)
    assert model.target.verifies_trees and "matmul_simd" in used
    assert tokens(with_oracle(model, PROMPT + expected), tokenizer, 6, tree_size=5)[:3] == expected[:3]


def test_a_long_prefill_and_odd_shapes_take_the_reference_implementations(on_metal, tiny):
    for overrides in ({}, {"head_dim": 48, "linear_value_head_dim": 48}):
        folder = tiny("qwen3_5_moe", 8, **overrides)
        model, tokenizer, _ = on_metal(CHIPS[0], folder, stand_in_matmul=True)
        replies = [stream_generate(m, tokenizer, PROMPT * 8, 3) for m in (model, load(folder, backend="mlx")[0])]
        assert [r.token for r in replies[0]] == [r.token for r in replies[1]]


@pytest.mark.parametrize(("chip", "dtype"), [(M3_MAX, mx.bfloat16), (M2, mx.float16)], ids=["bfloat16", "float16"])
def test_a_round_reads_back_twice_and_in_float16_also_looks_for_an_overflow(on_metal, chip, dtype):
    model, tokenizer, _ = on_metal(
        chip, HYBRID, drafter=FIXTURES / "dflash", weaver=FIXTURES / "weaver_v2", stand_in_matmul=True
    )
    assert model.target.backend.dtype == dtype
    model = replace(model, lookup=False)
    tokens(model, tokenizer, 6, tree_size=3)  # each specialization's first launch is evaluated on its own
    responses = stream_generate(model, tokenizer, PROMPT, 6, tree_size=3)
    next(responses)
    with recording_read_backs() as read_backs:
        next(responses)
    wait = ("mx.eval", "mlx_spec.engine.timing")  # for the candidates, and then for the sampled tokens
    overflow_check = [("__bool__", "mlx_spec.targets.native.float16")] * (dtype == mx.float16)
    # The stand-ins for the kernels read their sizes.
    assert [entry for entry in read_backs if entry[1] != "tests.support.mac"] == [wait, *overflow_check, wait]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("item", lambda x: x.item()),
        ("tolist", lambda x: x.tolist()),
        ("__bool__", bool),
        ("__int__", int),
        ("__float__", float),
        ("np.array", lambda x: np.array(x)),
        ("np.asarray", lambda x: np.asarray(x)),
    ],
)
def test_each_way_to_read_an_array_counts_unless_it_was_evaluated(name, read):
    with recording_read_backs() as read_backs:
        x = mx.array(1) + 1
        read(x)
        y = x + 1
        mx.eval({"nested": [y]})
        read(y)
    assert read_backs == [(name, __name__), ("mx.eval", __name__)]
