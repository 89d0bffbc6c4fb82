"""The builds of the CPU kernels that have fused multiply-add give the same bits. The NEON build runs in qemu."""

import subprocess

import mlx.core as mx
import pytest

from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.cpu.backend import CpuBackend
from mlx_spec.kernels.kv_cache import RowQuantization
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.sampling import SamplingParams
from tests.support import qemu
from tests.support.arrays import matrix, normal
from tests.support.models import assert_same_bits, native_target


@pytest.fixture(scope="module")
def arm_folder(tmp_path_factory):
    if not qemu.IS_INSTALLED:
        pytest.skip(f"this needs {qemu.COMPILER} and {qemu.EMULATOR}")
    folder = tmp_path_factory.mktemp("arm")
    qemu.cross_compile(folder)
    return folder


@pytest.fixture(scope="module")
def avx2(libraries):
    return CpuBackend(libraries("avx2"))


@pytest.fixture(scope="module", params=["avx512bw", "avx512", "neon"])
def other(request, libraries):
    if request.param != "neon":
        yield CpuBackend(libraries(request.param))
        return
    command = qemu.runner_command(request.getfixturevalue("arm_folder"), "neoverse-n1")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield CpuBackend(qemu.QemuLibrary(process))


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize(("bits", "group"), [(4, 64), (4, 32), (6, 64), (6, 32), (8, 64), (8, 32), (0, 0)])
def test_a_linear_layer(avx2, other, bits, group, precise):
    weights = matrix(70, 256, bits, group)
    layers = [CpuBackend(backend.library, precise).linear(weights) for backend in (avx2, other)]
    norm = avx2.norm(1 + 0.1 * normal(256), 1e-5)
    for rows in [*range(1, 14), 59]:
        assert_same_bits(*(layer(normal(rows, 256), norm, normal(rows, 70)) for layer in layers))


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_the_largest_sums(avx2, other, bits):
    words = mx.array([[0], [0xFFFFFFFF]], mx.uint32) * mx.ones((2, 2 * bits), mx.uint32)
    weights = Matrix(words, scales=mx.ones((2, 1)), biases=mx.zeros((2, 1)), bits=bits, group_size=64)
    x = mx.array([[127.0], [-127.0]]) * mx.ones(64)
    assert_same_bits(other.linear(weights)(x), avx2.linear(weights)(x))


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_moe"])
def test_the_logits_of_a_model_and_the_tokens_sampled_from_them(avx2, other, tiny, kind, precise):
    results = []
    for backend in (avx2, other):
        target = native_target(tiny(kind), CpuBackend(backend.library, precise))
        cache = target.make_cache()
        tree = Tree([7, 8, 9], [-1, 0, 0], [0.0] * 3)
        arrays = []
        for nodes, path in ((Tree.chain(range(40, 110)), range(70)), (tree, [0, 2]), (Tree.chain([5]), [0])):
            (output,) = target.verify([VerifyInput(cache, nodes, len(nodes))])
            sampling = SamplingParams(temperature=0.8, top_p=0.9)
            tokens = backend.sample(output.logits, sampling, sampling.keys(range(len(nodes))))
            arrays += [output.logits, tokens, *backend.top_k(output.logits, 5)]
            mx.eval(arrays)
            cache.commit(path)
        results.append(arrays)
    for expected, actual in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_attention_on_a_quantized_cache(avx2, other, bits):
    results = []
    for backend in (avx2, other):
        attention = backend.attention(AttentionSpec(6, 2, 64, 0.1))
        cache = attention.make_cache(RowQuantization(32, bits))
        results.append(attention(normal(45, 640), [cache], [TreeLayout.chain(0, 45)]))
    assert_same_bits(*results)


@pytest.mark.parametrize(("processor", "expected"), [("neoverse-n1", b"1"), ("cortex-a53", b"0")])
def test_the_neon_build_is_chosen_only_where_there_is_a_dot_product(arm_folder, processor, expected):
    assert subprocess.check_output([*qemu.runner_command(arm_folder, processor), "neon"]) == expected
