"""The emulator itself: it runs another project's kernels correctly, and catches each seeded fault."""

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary, read_source
from mlx_spec.kernels.metal.tensor_layout import assumed_tensor_layout, read_tensor_layout
from tests.support.arrays import matrix
from tests.support.mac import EARLY_M5, M5, ON_MAC
from tests.support.metal import compiler, metal_backend
from tests.support.models import assert_close

pytestmark = pytest.mark.metal


@pytest.mark.parametrize(("key_dim", "name"), [(64, "_gated_delta_kernel"), (128, "_gated_delta_kernel_packed")])
def test_it_runs_mlx_lms_gated_delta_kernels(monkeypatch, key_dim, name):
    with monkeypatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", compiler())
        patch.setattr(mx.metal, "is_available", lambda: True)
        kernel = (
            gated_delta._make_gated_delta_packed_kernel()
            if "packed" in name
            else gated_delta._make_gated_delta_kernel()
        )
    monkeypatch.setattr(gated_delta, name, kernel)
    mx.random.seed(0)
    q, k = (mx.random.normal((1, 6, 2, key_dim)) / key_dim**0.5 for _ in range(2))
    v = mx.random.normal((1, 6, 4, 32))
    state = mx.random.normal((1, 4, 32, key_dim))
    arguments = q, k, v, mx.random.uniform(shape=(1, 6, 4)), mx.random.uniform(shape=(1, 6, 4)), state
    for pair in zip(gated_delta.gated_delta_kernel(*arguments), gated_delta.gated_delta_ops(*arguments), strict=True):
        assert_close(*pair, 1e-5)


REVERSE = """
uint t = thread_position_in_threadgroup.x, i = thread_position_in_grid.x;
threadgroup float tile[64];
const device float* from = x;
tile[t] = from[i];
threadgroup_barrier(mem_flags::mem_threadgroup);
float value = tile[63 - t];
out[i] = T(value + simd_sum(0.0f));
"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# The text to replace in that kernel, its replacement, and what the emulator must then report.
FAULTS = [
    (BARRIER, "", "uninitialized read"),
    ("mem_threadgroup", "mem_none", "race on threadgroup"),
    ("mem_threadgroup", "mem_device", "race on threadgroup"),
    ("threadgroup_barrier", "simdgroup_barrier", "uninitialized read"),
    ("out[i] =", "tile[t] = 0; out[i] =", "race on threadgroup"),
    ("tile[t] = from", "tile[t / 2] = from", "race on threadgroup"),
    (BARRIER, f"if (t < 32) {BARRIER} else return;", "divergence"),
    ("simd_sum(0.0f)", "(t > 3 ? simd_sum(0.0f) : 0.0f)", "divergence"),
    ("from[i]", "from[i + 1]", "out of bounds near x"),
    ("from[i]", "from[int(i) - 1]", "out of bounds near x"),
    ("tile[63 - t]", "tile[64 - t]", "out of bounds"),
    ("out[i] = T(value + simd_sum(0.0f))", "if (i != 70) out[i] = T(value)", "unwritten output"),
    ("out[i] =", "out[t] =", "race between threadgroups"),
    ("value +", "float(out[i]) +", "uninitialized read of out"),
    ("from[i]", "(*(const device float4*)(from + 1))[0]", "misaligned"),
    ("from[i]", "float(1u << t)", "shift"),
    ("simd_sum(0.0f)", "simd_shuffle(0.0f, ushort(t))", "out of bounds in an array"),
    ("tile[64]", "tile[8193]", "32 KB"),
    ("const device float*", "const float*", "cannot initialize"),
    ("const device float*", "const constant float*", "cannot initialize"),
    ("from = x", "from = (const device float*)tile", "changes address space"),
    ("float value =", "float own[1], kept; float* value_at = own; float value =", "no address space"),
    ("out[i] = T(", "out[i] = (", "implicit conversion to bfloat"),
    ("float value", "double value", "double"),
    ("from[i]", "min(from[i], 1)", "ambiguous"),
    ("from[i]", "float4(uint4(t))[0]", "bit cast"),
    ("simd_sum(0.0f)", "simd_sum(size_t(0))", "64-bit"),
    ("float value =", "float own[t + 1]; float value =", "variable length"),
]


def run(compile_kernel, source):
    kernel = compile_kernel(name="reverse", input_names=["x"], output_names=["out"], source=source)
    options = {
        "grid": (128, 1, 1),
        "threadgroup": (64, 1, 1),
        "output_shapes": [(128,)],
        "output_dtypes": [mx.bfloat16],
    }
    return kernel(inputs=[mx.arange(128.0)], template=[("T", mx.bfloat16)], **options)[0].tolist()


def test_the_correct_kernel_runs():
    assert run(compiler(), REVERSE) == [*range(63, -1, -1), *range(127, 63, -1)]


LANE_FUNCTIONS = """
const uint lane = thread_index_in_simdgroup, value = x[lane];
const uint results[8] = {
    simd_shuffle(value, ushort(31 - lane)), simd_broadcast_first(value), simd_shuffle_up(value, 2),
    simd_shuffle_down(value, 2), simd_prefix_exclusive_sum(value), popcount(value), clz(value), ctz(value)};
for (uint i = 0; i < 8; i++) out[32 * i + lane] = results[i];
"""


def test_the_functions_of_lanes_and_bits_do_what_metal_specifies():
    values = [3 * lane + 5 for lane in range(32)]
    kernel = compiler()(name="lanes", input_names=["x"], output_names=["out"], source=LANE_FUNCTIONS)
    options = {"grid": (32, 1, 1), "threadgroup": (32, 1, 1), "output_shapes": [(8, 32)], "output_dtypes": [mx.uint32]}
    assert kernel(inputs=[mx.array(values, mx.uint32)], **options)[0].tolist() == [
        values[::-1],
        [values[0]] * 32,
        values[:2] + values[:-2],
        values[2:] + values[-2:],
        [sum(values[:lane]) for lane in range(32)],
        [value.bit_count() for value in values],
        [32 - value.bit_length() for value in values],
        [(value & -value).bit_length() - 1 for value in values],
    ]


ACTIVATIONS = "device T, Extents, tensor_inline> activations((device T*)"
# The text to replace in one of our kernels, its replacement, and the rule of Apple's headers that it breaks.
BROKEN_RULES = [
    ("packed", "    ROWS, 64, GROUP, false", "    ROWS, 64, 24, false", "K must be a multiple of 16"),
    ("packed", "    ROWS, 64, GROUP, false", "    8, 8, GROUP, false", "M or N must be a multiple of 16"),
    ("packed", "    ROWS, 64, GROUP, false", "    4, 64, GROUP, false", "multiples of 8"),
    ("packed", ACTIVATIONS, ACTIVATIONS.replace(" T", " float"), "does not take these types"),
    ("packed", ACTIVATIONS, f"const {ACTIVATIONS}", "does not take these types"),
    ("packed", "Extents(inputs, ROWS)", "Extents(inputs, outputs.rows)", "beyond its tensor"),
    ("packed", "execution_simdgroups<2>", "execution_simdgroups<4>", "scope is not the threadgroup"),
    ("tensor", "metal::execution_simdgroup>", "metal::execution_simdgroups<2>>", "a scope of one SIMD-group"),
    ("tensor", "16, 32, 16, false", "16, 64, 16, false", "must be 16 or 32"),
    ("tensor", "16, 32, 16, false", "16, 16, 16, false", "must be 32"),
    ("tensor", "right_input_cooperative_tensor<T", "right_input_cooperative_tensor<half", "call to 'run'"),
    ("tensor", "UNROLL for (short i = 0; i < 16; i++) products[i] = 0.0f;", "auto copy = products;", "deleted"),
]


if not ON_MAC:  # a GPU reports none of this
    from tests.msl.emulator import Emulator, Fault

    @pytest.mark.parametrize(("old", "new", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
    def test_a_seeded_fault_is_caught(old, new, message):
        assert old in REVERSE
        with pytest.raises((Fault, RuntimeError), match=message):
            run(Emulator(), REVERSE.replace(old, new))

    @pytest.mark.parametrize(("source", "old", "new", "message"), BROKEN_RULES, ids=[rule[3] for rule in BROKEN_RULES])
    def test_a_broken_rule_of_apples_headers_is_caught(source, old, new, message):
        def edited(name, source, **others):
            return Emulator()(name, source=source.replace(old, new), **others)

        assert old in read_source(f"matmul_{source}.metal")
        backend = metal_backend(mx.bfloat16, M5 if source == "packed" else EARLY_M5, edited)
        with pytest.raises((Fault, KernelFailed)) as caught:
            backend.linear(matrix(64, 64))(mx.ones((3, 64)))
        assert message in str(caught.value.__cause__ or caught.value)

    def test_the_layout_that_doctor_expects_is_the_one_on_which_the_kernels_are_tested():
        assert read_tensor_layout(MetalLibrary(Emulator())) == assumed_tensor_layout()

    def test_bytes_are_counted_once_for_each_threadgroup():
        emulator = Emulator()
        run(emulator, REVERSE.replace("from[i]", "from[t % 8] + from[t % 16]"))
        assert emulator.bytes_read["reverse", "x"] == 2 * 16 * 4
