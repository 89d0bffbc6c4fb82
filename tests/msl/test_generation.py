"""Whole replies through the metal back end."""

from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_spec import draft, load, stream_generate
from mlx_spec.kernels import select
from mlx_spec.kernels.frontier import TableFrontier
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.loading import load as loading
from tests.support.metal import CHIPS, AdmitAll, compiler
from tests.support.models import FIXTURES, HYBRID
from tests.support.trees import with_oracle

pytestmark = pytest.mark.metal

PROMPT = list(range(70, 79))
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 2}


@pytest.fixture
def on_metal(monkeypatch):
    """Loads a model as a Mac would, with every kernel admitted. Also gives the names of the sources that ran."""

    def load_on(chip, *arguments, **options):
        compile_kernel, used = compiler(), set()

        def recording(**source):
            used.add(source["name"].removeprefix("mlx_spec_"))
            return compile_kernel(**source)

        class Admission:
            def backend(self, dtype, precise):
                return MetalBackend(MetalLibrary(recording), AdmitAll(), chip, dtype, precise)

        with monkeypatch.context() as patch:
            patch.setattr(select, "has_metal", lambda: True)
            patch.setattr(select, "metal_autotuner", Admission)
            patch.setattr(loading, "warm_up", lambda _: None)  # so that `used` tells what a reply runs
            return *load(*arguments, **options), used

    return load_on


def tokens(model, tokenizer, count, **options):
    return [response.token for response in stream_generate(model, tokenizer, PROMPT, count, **options)]


def test_the_hybrid_with_dflash_and_weaver(on_metal):
    options = {"drafter": FIXTURES / "uzu_bundle", "bits": 4, "precise": True}
    model, tokenizer, used = on_metal(CHIPS[0], HYBRID, **options)
    twin, _ = load(HYBRID, backend="mlx", **options)
    expected = tokens(twin, tokenizer, 12, tree_size=1, **SAMPLED)
    assert model.backend == "metal"
    assert tokens(model, tokenizer, 5, tree_size=8, **SAMPLED) == expected[:5]
    assert used == {
        *("attention_prepare", "attention_split", "attention_merge", "delta_steps", "delta_tree", "delta_commit"),
        *("matmul_simd", "top_k", "gumbel", "rescore", "grow", "sample", "rotate_in", "rotate_out"),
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
    oracle, size = with_oracle(model, PROMPT + expected, 0.3), model.target.backend.tree_size
    assert tokens(oracle, tokenizer, 8) == expected[:8]  # at the sizes that the clock chooses
    drafted = list(stream_generate(oracle, tokenizer, PROMPT, 24, tree_size=size))
    assert [response.token for response in drafted] == expected
    assert 2 < drafted[-1].stats.passes < 15
    assert ("matmul_tensor" in used) == chip.has_tensor_operations


@pytest.mark.parametrize("name", ["speculators_dflash", "dspark", "dflash2", "target_qwen3_5"])
def test_each_kind_of_drafter_proposes_what_it_does_on_the_twins(on_metal, name):
    options = {"drafter": FIXTURES / name, "precise": True}
    ours, theirs = (
        draft(loaded[0], PROMPT * 2, 5)
        for loaded in (on_metal(CHIPS[0], HYBRID, **options), load(HYBRID, backend="mlx", **options))
    )
    assert ours.tokens == theirs.tokens
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-3)


def test_a_wrapped_model_in_bfloat16_gets_our_matmul(on_metal, tiny):
    model, tokenizer, used = on_metal(CHIPS[0], tiny("gemma3_text", dtype=mx.bfloat16, sharpness=4))
    expected = tokens(model, tokenizer, 6, tree_size=1)
    assert model.target.takes_trees and "matmul_simd" in used
    assert tokens(with_oracle(model, PROMPT + expected), tokenizer, 6, tree_size=5)[:3] == expected[:3]


def test_a_long_prefill_and_odd_shapes_take_the_twins(on_metal, tiny):
    for overrides in ({}, {"head_dim": 48, "linear_value_head_dim": 48}):
        folder = tiny("qwen3_5_moe", 8, **overrides)
        model, tokenizer, _ = on_metal(CHIPS[0], folder)
        replies = [stream_generate(m, tokenizer, PROMPT * 8, 3) for m in (model, load(folder, backend="mlx")[0])]
        assert [r.token for r in replies[0]] == [r.token for r in replies[1]]


def test_a_round_in_bfloat16_reads_back_twice(on_metal, monkeypatch):
    model, tokenizer, _ = on_metal(CHIPS[0], HYBRID, drafter=FIXTURES / "dflash", weaver=FIXTURES / "weaver_v2")
    assert model.target.backend.dtype == mx.bfloat16
    model = replace(model, speculator=replace(model.speculator, lookup=False))
    tokens(model, tokenizer, 6, tree_size=3)  # each specialisation's first launch is evaluated on its own
    responses = stream_generate(model, tokenizer, PROMPT, 6, tree_size=3)
    next(responses)
    waits, evaluate, read = [], mx.eval, TableFrontier.read
    monkeypatch.setattr(mx, "eval", lambda *arrays: (waits.append("picks"), evaluate(*arrays))[1])
    monkeypatch.setattr(TableFrontier, "read", lambda self: (waits.append("candidates"), read(self))[1])
    next(responses)
    assert waits == ["candidates", "picks"]
