"""Reads the matrices of an uzu bundle.

A quantized matrix is stored as integer codes, with a scale and a zero point for each group of inputs. Those map exactly
onto MLX's affine format, so nothing is quantized a second time. The matrix sits between two Hadamard rotations, which
are applied at run time (see `kernels/rotation.py`).
"""

import json
import math
from dataclasses import replace

import mlx.core as mx

from mlx_spec.checkpoints.fields import Fields
from mlx_spec.checkpoints.tensors import AFFINE_GROUP_SIZES, Tensors
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.rotation import HADAMARD_SIZE

SUPPORTED_BITS = (4, 8)
SUPPORTED_ROTATION = {"block_size": HADAMARD_SIZE, "processing_mode": "input_output"}


def read_matrix(
    tensors: Tensors, metadata: dict[str, str], name: str, outputs: int, inputs: int, has_bias: bool
) -> Matrix:
    """Take a linear layer `[outputs, inputs]` from the tensors. The file's `metadata` says how it is stored."""
    bias = tensors.take(f"{name}.biases", outputs) if has_bias else None
    prefix = f"{name}.weights"
    try:
        spec = Fields(tensors.source, json.loads(metadata[f"{prefix}.spec"]))
    except (KeyError, ValueError):
        raise tensors.error(f"does not say how {prefix} is stored") from None
    if spec.get("type", str) == "FullPrecisionSpec":
        weight = tensors.take(f"{prefix}.weights", outputs, inputs)
        return tensors.quantize_if_asked(Matrix(weight, bias))

    spec.require("type", "HybridSpec")
    spec.require_off("adapter_spec")
    rotation = _rotation_settings(spec)
    if rotation != SUPPORTED_ROTATION or inputs % HADAMARD_SIZE != 0 or outputs % HADAMARD_SIZE != 0:
        raise spec.error(f"rotates {prefix} in a way that is not supported, {rotation}")
    return replace(
        _read_quantized(tensors, spec.section("quantization_spec"), f"{prefix}.quantized", outputs, inputs),
        bias=bias,
        input_signs=tensors.take(f"{prefix}.incoherence_signs.input_signs", inputs),
        output_signs=tensors.take(f"{prefix}.incoherence_signs.output_signs", outputs),
    )


def _rotation_settings(spec: Fields) -> dict[str, object]:
    """Return the settings of the rotation, which lalamo calls incoherence processing. Later versions nest them."""
    nested = spec.get("incoherence_spec", dict, default={})
    return {key: nested.get(key) or spec.get(f"incoherence_{key}", object) for key in SUPPORTED_ROTATION}


def _read_quantized(tensors: Tensors, spec: Fields, name: str, outputs: int, inputs: int) -> Matrix:
    """Return the matrix `(code - zero_point) * scale` in MLX's affine format, which is `code * scale + bias`."""
    spec.require("type", "IntSpec")
    spec.require("layout", "output_input")
    bits = spec.size("bits")
    group_size = spec.size("group_size")
    if bits not in SUPPORTED_BITS or group_size not in AFFINE_GROUP_SIZES or inputs % group_size != 0:
        raise spec.error(f"has {name} at {bits} bits in groups of {group_size}, which is not supported")

    # MLX needs the scales as `[outputs, groups]`. Bundles have them that way or transposed, and only the shape tells.
    groups = inputs // group_size
    is_transposed = tensors.shape(f"{name}.scales") == (groups, outputs)
    stored_shape = (groups, outputs) if is_transposed else (outputs, groups)
    # Float32 holds the product of a scale and its zero point exactly.
    scales = tensors.take(f"{name}.scales", *stored_shape).astype(mx.float32)
    if is_transposed:
        scales = mx.contiguous(scales.T)
    if spec.get("is_symmetric", bool):
        biases = -scales * 2 ** (bits - 1)
    else:
        zero_points = _read_zero_points(tensors, f"{name}.zero_points", stored_shape, bits)
        if is_transposed:
            zero_points = mx.contiguous(zero_points.T)
        biases = -scales * zero_points

    codes = tensors.take(f"{name}.weights", outputs, inputs * bits // 8)
    if codes.dtype != mx.uint8:
        raise spec.error(f"has {name}.weights in {codes.dtype}, not in bytes")
    return Matrix(codes.view(mx.uint32), scales=scales, biases=biases, bits=bits, group_size=group_size)


def _read_zero_points(tensors: Tensors, name: str, shape: tuple[int, int], bits: int) -> mx.array:
    """Return the zero points, unpacked to this shape. At 4 bits each byte holds two, with the first in its low half."""
    rows, columns = shape
    bytes_per_row = math.ceil(columns * bits / 8)
    packed = tensors.take(name, rows, bytes_per_row)
    if bits == 8:
        return packed
    unpacked = mx.stack([packed & 0xF, packed >> 4], axis=-1).flatten(1)
    return unpacked[:, :columns]
