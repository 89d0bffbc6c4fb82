"""Reads a Weaver from a `.pth` file, or from a safetensors file with the same tensors and the config in its metadata.

There are two versions. v1 has learned position embeddings and a GELU MLP, and v2 has RoPE and a SwiGLU MLP.
"""

import json
from pathlib import Path

import mlx.core as mx

from mlx_spec.checkpoints.fields import Fields
from mlx_spec.checkpoints.pth import read_pth
from mlx_spec.checkpoints.tensors import Tensors, check_format_version
from mlx_spec.drafters.weaver import BlockWeights, WeaverCheckpoint, WeaverConfig
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors
from mlx_spec.kernels.matrix import Norm

NORM_EPS = 1e-6
# These settings choose among the publisher's variants of the architecture. Only this one is implemented.
FIXED_SETTINGS = {"encoder_mode": 3, "score_head": 4}


def read_weaver_file(path: Path, bits: int | None) -> WeaverCheckpoint:
    """Read the Weaver in a file. Its dense matrices are quantized to `bits`, if that is given."""
    open_file = _open_safetensors if path.suffix == ".safetensors" else _open_pth
    fields, tensors = open_file(path, bits)
    is_v1 = "pos_emb" in tensors
    config = _parse_config(fields, is_v1)
    hidden_size = config.hidden_size
    rank = config.rank
    block_names = [f"blocks.{index}" for index in range(fields.size("num_layers"))]
    checkpoint = WeaverCheckpoint(
        config=config,
        # Despite its name, `output_norm` is applied to the Weaver's input: the output of the target and the drafter.
        state_norm=_read_norm(tensors, "output_norm", hidden_size),
        state_in=tensors.matrix("proposal_in", rank, hidden_size, has_bias=True),
        token_norm=_read_norm(tensors, "embed_norm", hidden_size),
        token_in=tensors.matrix("token_in", rank, hidden_size, has_bias=True),
        positions=tensors.take("pos_emb", config.max_depth, rank) if is_v1 else None,
        blocks=[_read_block(tensors, name, rank, fields.size("mlp_dim"), is_v1) for name in block_names],
        query_norm=_read_norm(tensors, "out_norm", rank),
        query_out=tensors.matrix("lm_head_query_in", hidden_size, rank),
    )
    tensors.check_all_used()
    return checkpoint


def _open_safetensors(path: Path, bits: int | None) -> tuple[Fields, Tensors]:
    metadata = check_safetensors(path)
    check_format_version(metadata.get("mlx_spec_format"), path)
    try:
        return Fields(path, json.loads(metadata["weaver_config"])), Tensors.read([path], bits)
    except (KeyError, ValueError):
        raise _not_a_weaver_error(path) from None


def _open_pth(path: Path, bits: int | None) -> tuple[Fields, Tensors]:
    content = read_pth(path)
    if not isinstance(content, dict) or "config" not in content:
        raise _not_a_weaver_error(path)
    arrays = content.get("state_dict")
    if not isinstance(arrays, dict) or not all(isinstance(array, mx.array) for array in arrays.values()):
        raise _not_a_weaver_error(path)
    return Fields(path, content["config"]), Tensors(arrays, path, bits)


def _not_a_weaver_error(path: Path) -> MlxSpecError:
    return MlxSpecError(f"{path} is not a Weaver. Give a Weaver's .pth file, or the folder of a trained pair.")


def _parse_config(fields: Fields, is_v1: bool) -> WeaverConfig:
    for name, supported in FIXED_SETTINGS.items():
        fields.require(name, supported)
    if not is_v1:
        fields.require("activation", "swiglu")
    return WeaverConfig(
        hidden_size=fields.size("d_model"),
        rank=fields.size("d_rank"),
        heads=fields.size("num_heads"),
        max_depth=fields.size("K"),
        pool_size=fields.size("candidate_pool_size"),
        rope_base=None if is_v1 else fields.get("rope_base", float, default=10000.0),
    )


def _read_norm(tensors: Tensors, name: str, size: int) -> Norm:
    return Norm(tensors.take(f"{name}.weight", size), NORM_EPS, bias=tensors.take(f"{name}.bias", size))


def _read_block(tensors: Tensors, name: str, rank: int, mlp_size: int, is_v1: bool) -> BlockWeights:
    # Either version may have its query, key and value projections fused or separate.
    if f"{name}.qkv_proj.weight" in tensors:
        qkv = [tensors.matrix(f"{name}.qkv_proj", 3 * rank, rank)]
    else:
        qkv = [tensors.matrix(f"{name}.{projection}", rank, rank) for projection in ("q_proj", "k_proj", "v_proj")]
    if is_v1:
        gate = None
        up = tensors.matrix(f"{name}.fc1", mlp_size, rank, has_bias=True)
        down_name = f"{name}.fc2"
    else:
        gate_up = tensors.matrix(f"{name}.gate_up_proj", 2 * mlp_size, rank, has_bias=True)
        gate = gate_up.take(slice(0, mlp_size))
        up = gate_up.take(slice(mlp_size, 2 * mlp_size))
        down_name = f"{name}.down_proj"
    return BlockWeights(
        attention_norm=_read_norm(tensors, f"{name}.norm_attn", rank),
        qkv=qkv,
        out=tensors.matrix(f"{name}.o_proj", rank, rank),
        mlp_norm=_read_norm(tensors, f"{name}.norm_mlp", rank),
        gate=gate,
        up=up,
        down=tensors.matrix(down_name, rank, mlp_size, has_bias=True),
    )
