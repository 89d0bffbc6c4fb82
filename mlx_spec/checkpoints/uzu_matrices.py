"""The matrices of an uzu bundle, mapped onto MLX's affine format with no second rounding."""

import json
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.tensors import Fields, Tensors
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.rotation import RUN


def read_matrix(tensors: Tensors, specs: dict[str, str], name: str, outputs: int, inputs: int, bias: bool) -> Matrix:
    """`specs` is the file's metadata."""
    offset = tensors.take(f"{name}.biases", outputs) if bias else None
    name = f"{name}.weights"
    try:
        spec = Fields(tensors.source, json.loads(specs[f"{name}.spec"]))
    except (KeyError, ValueError):
        raise tensors.refusal(f"does not say how {name} is stored") from None
    if spec.get("type", str) == "FullPrecisionSpec":
        return tensors.rounded(Matrix(tensors.take(f"{name}.weights", outputs, inputs), offset))

    spec.require("type", "HybridSpec")
    spec.require("adapter_spec", None)
    nested = spec.get("incoherence_spec", dict, {})
    found = {
        key: nested.get(key) or spec.get(f"incoherence_{key}", object) for key in ("block_size", "processing_mode")
    }
    if found != {"block_size": RUN, "processing_mode": "input_output"} or inputs % RUN or outputs % RUN:
        raise spec.refusal(f"rotates {name} in a way that is not supported, {found}")
    return replace(
        _read_codes(tensors, spec.section("quantization_spec"), f"{name}.quantized", outputs, inputs),
        bias=offset,
        input_signs=tensors.take(f"{name}.incoherence_signs.input_signs", inputs),
        output_signs=tensors.take(f"{name}.incoherence_signs.output_signs", outputs),
    )


def _read_codes(tensors: Tensors, spec: Fields, name: str, outputs: int, inputs: int) -> Matrix:
    spec.require("type", "IntSpec")
    spec.require("layout", "output_input")
    bits, group_size = spec.size("bits"), spec.size("group_size")
    if bits not in (4, 8) or group_size not in (32, 64, 128) or inputs % group_size:
        raise spec.refusal(f"has {name} at {bits} bits in groups of {group_size}, which is not supported")
    # Nothing in the file names the orientation of the scales, so their shape has to tell.
    groups = inputs // group_size
    groups_first = tensors.shape(f"{name}.scales") == (groups, outputs)
    rows, columns = (groups, outputs) if groups_first else (outputs, groups)
    # Float32 holds each scale times its zero point exactly.
    scales = tensors.take(f"{name}.scales", rows, columns).astype(mx.float32)
    zero_points: Any = 2 ** (bits - 1)
    if not spec.get("is_symmetric", bool):
        zero_points = tensors.take(f"{name}.zero_points", rows, -(-columns * bits // 8))
        if bits == 4:
            zero_points = mx.stack([zero_points & 15, zero_points >> 4], axis=-1).flatten(1)[:, :columns]
    scales, biases = (mx.contiguous(a.T) if groups_first else a for a in (scales, -scales * zero_points))
    codes = tensors.take(f"{name}.weights", outputs, inputs * bits // 8)
    if codes.dtype != mx.uint8:
        raise spec.refusal(f"has {name}.weights in {codes.dtype}, not in bytes")
    return Matrix(codes.view(mx.uint32), None, scales, biases, bits, group_size)
