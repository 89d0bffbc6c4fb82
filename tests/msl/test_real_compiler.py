"""What only Apple's own compiler can show."""

import platform
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.metal.attention import TENSOR_OPERATIONS
from mlx_spec.kernels.metal.library import KernelFailed
from mlx_spec.kernels.metal.matmul_variants import NARROW, PACKED, WIDE
from tests.support.arrays import matrix, normal
from tests.support.mac import M5, ON_MAC
from tests.support.metal import metal_backend

HAS_METAL_4 = ON_MAC and int(platform.mac_ver()[0].partition(".")[0]) >= 26

pytestmark = [pytest.mark.metal, pytest.mark.skipif(not HAS_METAL_4, reason="it needs Metal 4, from macOS 26")]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("variant", [WIDE, NARROW, PACKED])
def test_the_tensor_matmul_compiles_even_where_the_gpu_cannot_load_it(variant, dtype):
    chip = replace(M5, macos=platform.mac_ver()[0]) if variant == PACKED else M5
    if variant == PACKED and not chip.has_packed_tensors:
        pytest.skip("it needs macOS 26.4")
    backend = metal_backend(dtype, chip, variant=variant)
    try:
        backend.linear(matrix(64, 128, dtype=dtype))(normal(8, 128), backend.norm(mx.ones(128), 1e-6))
    except KernelFailed as failure:
        assert "Unable to load kernel" in str(failure.__cause__), failure.__cause__
    assert backend._library.compilations == 1


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_the_tensor_attention_compiles_even_where_the_gpu_cannot_load_it(dtype):
    backend = metal_backend(dtype, M5, variant=TENSOR_OPERATIONS)
    attention = backend.attention(AttentionSpec(2, 1, 256, 1 / 16))
    try:
        attention(normal(8, 1024).astype(dtype), [attention.make_cache()], [TreeLayout.chain(0, 8)])
    except KernelFailed as failure:
        assert "Unable to load kernel" in str(failure.__cause__), failure.__cause__
    assert "attention_tensor" in backend._library._kernels
