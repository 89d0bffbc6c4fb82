"""The counts of `bench.metal_counts`, on a tiny hybrid model whose true figures are known from its weights."""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from bench.counting import measures
from bench.counting.arms import MlxLmArm, OurArm, load_on, metal_backend
from bench.counting.executor import Executor
from mlx_spec.kernels.metal.dispatcher import KernelCase
from tests.support.mac import M5, FixedAutotuner
from tests.support.models import FIXTURES

pytestmark = [pytest.mark.metal, pytest.mark.skipif(sys.platform != "linux", reason="the GPU is simulated on Linux")]


@pytest.fixture
def folder(tiny, pytestconfig):
    """Give a model that fits the fixtures' drafters, and whose context is long enough for the counts."""
    if pytestconfig.getoption("mac"):
        pytest.skip("--mac replaces the matmul that is counted here")
    return tiny("qwen3_5", dtype=mx.bfloat16, num_hidden_layers=8, hidden_size=128, max_position_embeddings=2048)


def linear_layers(model):
    return [module for module in model.modules() if isinstance(module, nn.QuantizedLinear)]


def weight_bytes(layers):
    return sum(layer.weight.nbytes + layer.scales.nbytes + layer.biases.nbytes for layer in layers)


def test_a_token_of_mlx_lm_multiplies_by_each_matrix_once(folder):
    model, tokenizer = mlx_lm.load(str(folder))
    layers = linear_layers(model)
    counts = measures.count_round(MlxLmArm(model, tokenizer), Executor())
    matmuls = counts["operations"]["verify: QuantizedMatmul"]
    assert matmuls["dispatches"] == len(layers)
    assert matmuls["stored_bytes_read"] == weight_bytes(layers)


def test_a_round_reads_all_weights_and_reads_back_twice_even_with_a_penalty(folder):
    model, _ = mlx_lm.load(str(folder))
    layers = linear_layers(model)
    options = {"tree_size": 16, "repetition_penalty": 1.1}
    arm = OurArm(*load_on(metal_backend(), folder, FIXTURES / "uzu_bundle"), options)
    executor = Executor()
    matmuls = measures.count_round(arm, executor)["operations"]["verify: matmul_tensor"]
    assert matmuls["stored_bytes_read_once"] == pytest.approx(weight_bytes(layers), rel=0.02)  # plus the norms
    assert measures.time_round(arm, executor)["read_backs"] == 2


def test_saved_autotune_results_neither_choose_the_kernels_nor_change(empty_cache):
    case = KernelCase.of("gumbel", mx.bfloat16, pool=32)
    assert FixedAutotuner(None, M5, is_faster=lambda _: False).fastest([case]) is None
    assert metal_backend().dispatcher.selector.fastest([case]) is case
    assert FixedAutotuner(None, M5).fastest([case]) is None
