"""Weaver v1 and v2, as a `.pth` file, or as safetensors with the same names and the config in its metadata."""

import json
from pathlib import Path

import mlx.core as mx

from mlx_spec.checkpoints.pth import read_pth
from mlx_spec.checkpoints.tensors import Fields, Tensors, check_format_version
from mlx_spec.drafters.weaver import BlockWeights, WeaverCheckpoint, WeaverConfig
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors
from mlx_spec.kernels.matrix import Matrix, Norm

EPS = 1e-6
FIXED_SETTINGS = {"encoder_mode": 3, "score_head": 4}


def _open(path: Path, bits: int | None) -> tuple[Fields, Tensors]:
    not_a_weaver = MlxSpecError(f"{path} is not a Weaver. Give a Weaver's .pth file, or the folder of a trained pair.")
    if path.suffix == ".safetensors":
        metadata = check_safetensors(path)
        check_format_version(metadata.get("mlx_spec_format"), path)
        try:
            return Fields(path, json.loads(metadata["weaver_config"])), Tensors.read([path], bits)
        except (KeyError, ValueError):
            raise not_a_weaver from None
    content = read_pth(path)
    state = content.get("state_dict") if isinstance(content, dict) and "config" in content else None
    if not isinstance(state, dict) or not all(isinstance(tensor, mx.array) for tensor in state.values()):
        raise not_a_weaver
    return Fields(path, content["config"]), Tensors(state, path, bits)


def read_weaver_file(path: Path, bits: int | None) -> WeaverCheckpoint:
    fields, tensors = _open(path, bits)
    learned_positions = "pos_emb" in tensors
    for name, value in (FIXED_SETTINGS if learned_positions else {**FIXED_SETTINGS, "activation": "swiglu"}).items():
        fields.require(name, value)
    hidden, rank = fields.size("d_model"), fields.size("d_rank")
    config = WeaverConfig(
        hidden_size=hidden,
        rank=rank,
        heads=fields.size("num_heads"),
        max_depth=fields.size("K"),
        pool_size=fields.size("candidate_pool_size"),
        rope_base=None if learned_positions else fields.get("rope_base", float, 10000.0),
    )
    blocks = [f"blocks.{index}" for index in range(fields.size("num_layers"))]
    checkpoint = WeaverCheckpoint(
        config,
        state_norm=_norm(tensors, "output_norm", hidden),
        state_in=tensors.matrix("proposal_in", rank, hidden, bias=True),
        token_norm=_norm(tensors, "embed_norm", hidden),
        token_in=tensors.matrix("token_in", rank, hidden, bias=True),
        positions=tensors.take("pos_emb", config.max_depth, rank) if learned_positions else None,
        blocks=[_read_block(tensors, name, rank, fields.size("mlp_dim"), learned_positions) for name in blocks],
        query_norm=_norm(tensors, "out_norm", rank),
        query_out=tensors.matrix("lm_head_query_in", hidden, rank),
    )
    tensors.finish()
    return checkpoint


def _norm(tensors: Tensors, name: str, size: int) -> Norm:
    return Norm(tensors.take(f"{name}.weight", size), EPS, tensors.take(f"{name}.bias", size))


def _read_block(tensors: Tensors, name: str, rank: int, inner: int, gelu: bool) -> BlockWeights:
    if f"{name}.qkv_proj.weight" in tensors:
        qkv = [tensors.matrix(f"{name}.qkv_proj", 3 * rank, rank)]
    else:
        qkv = [tensors.matrix(f"{name}.{x}_proj", rank, rank) for x in "qkv"]
    gate: Matrix | None = None
    if gelu:
        up = tensors.matrix(f"{name}.fc1", inner, rank, bias=True)
    else:
        both = tensors.matrix(f"{name}.gate_up_proj", 2 * inner, rank, bias=True)
        gate, up = both.take(slice(inner)), both.take(slice(inner, None))
    return BlockWeights(
        attention_norm=_norm(tensors, f"{name}.norm_attn", rank),
        qkv=qkv,
        out=tensors.matrix(f"{name}.o_proj", rank, rank),
        mlp_norm=_norm(tensors, f"{name}.norm_mlp", rank),
        gate=gate,
        up=up,
        down=tensors.matrix(f"{name}.{'fc2' if gelu else 'down_proj'}", rank, inner, bias=True),
    )
