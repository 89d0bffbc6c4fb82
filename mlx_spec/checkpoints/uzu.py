"""An uzu bundle: a DFlash and a Weaver v2 in one file, under lalamo's names."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.rope import plain_rope_fields
from mlx_spec.checkpoints.tensors import Fields, Tensors
from mlx_spec.checkpoints.uzu_matrices import read_matrix
from mlx_spec.drafters.convolution import ConvolutionWeights
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig, LayerConfig, LayerWeights
from mlx_spec.drafters.weaver import BlockWeights, WeaverCheckpoint, WeaverConfig
from mlx_spec.files import check_safetensors
from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.rotation import RUN

DRAFT, WEAVER = "speculator.draft_model.", "speculator.weaver."


def is_bundle(content: dict[str, Any]) -> bool:
    return "speculator_config" in content


def has_weaver(content: dict[str, Any]) -> bool:
    return isinstance(section := content.get("speculator_config"), dict) and bool(section.get("weaver_config"))


def _rope_base(fields: Fields) -> float:
    rope = fields.section("rope_config")
    rope.require("type", "UnscaledRoPEConfig")
    return rope.get("base", float)


def _norm_eps(fields: Fields, name: str) -> float:
    norm = fields.section(name)
    for setting in ("scale_offset", "subtract_mean"):
        norm.require(setting, None)
    return norm.get("epsilon", float)


def parse_config(content: dict[str, Any], source: Path) -> DFlashConfig:
    fields = Fields(source, content).section("speculator_config").section("draft_config")
    layers = tuple(_parse_layer(Fields(source, layer)) for layer in fields.get("layer_configs", list))
    if len({layer.head_dim for layer in layers}) != 1:
        raise fields.refusal("does not have layers of one head size")
    return DFlashConfig(
        hidden_size=fields.size("model_dim"),
        intermediate_size=fields.size("hidden_dim"),
        vocab_size=fields.size("vocab_size"),
        target_layers=fields.size("num_target_layers"),
        target_layer_ids=tuple(fields.get("target_layer_ids", list)),
        block_size=fields.size("block_size"),
        mask_token=fields.get("mask_token_id", int),
        eps=_norm_eps(fields, "context_norm_config"),
        rope=Rope.plain(layers[0].head_dim, _rope_base(fields)),
        layers=layers,
        rope_fields=plain_rope_fields(_rope_base(fields)),
    )


def _parse_layer(layer: Fields) -> LayerConfig:
    mixer = layer.section("mixer_config")
    convolution, taps, group = layer.get("mixer_conv_config", dict, None), 0, 0
    if layer.get("mlp_conv_config", dict, None) != convolution:
        raise layer.refusal("has an mlp_conv_config unlike its mixer_conv_config")
    if convolution is not None:
        taps, group = (layer.section("mixer_conv_config").size(f"conv_{name}_size") for name in ("kernel", "group"))
    for setting in ("logit_soft_cap", "has_sinks", "has_gate", "normalize_values"):
        mixer.require(setting, None)
    head_dim, causal, window = (
        mixer.size("head_dim"),
        mixer.get("is_causal", bool),
        mixer.size("sliding_window_size", 0),
    )
    if window and not causal:
        window = window // 2 + 1  # here it is the whole width, centred on the query
    scale = mixer.get("scale", float, head_dim**-0.5)
    return LayerConfig(
        mixer.size("num_heads"), mixer.size("num_groups"), head_dim, scale, causal, window, False, taps, group
    )


class _Part:
    """The tensors of the drafter, or those of the Weaver."""

    def __init__(self, folder: Path, prefix: str, bits: int | None) -> None:
        self._specs, self._prefix = check_safetensors(folder / "model.safetensors"), prefix
        self.tensors = Tensors.read([folder / "model.safetensors"], bits)
        self.tensors.discard(WEAVER if prefix == DRAFT else DRAFT)

    def has(self, name: str) -> bool:
        return f"{self._prefix}{name}.weights.spec" in self._specs

    def scales(self, name: str, size: int) -> mx.array:
        return self.tensors.take(f"{self._prefix}{name}.scales", size)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.scales(name, size), eps, self.tensors.take(f"{self._prefix}{name}.biases", size))

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        return read_matrix(self.tensors, self._specs, self._prefix + name, outputs, inputs, bias)

    def convolution(self, name: str, shape: LayerConfig, hidden: int) -> ConvolutionWeights:
        """Here the last tap multiplies the row itself."""
        sides = [
            self.tensors.take(f"{self._prefix}{name}.{x}_conv.weights", hidden, shape.conv_taps)
            for x in ("pre", "post")
        ]
        projection = self.matrix(f"{name}.kernel_projection", 2 * shape.conv_taps * hidden // shape.conv_group, hidden)
        return ConvolutionWeights(mx.stack(sides).swapaxes(1, 2)[:, ::-1], projection)

    def split(self, name: str, sizes: list[int], inputs: int, bias: bool = False) -> list[Matrix]:
        matrix = self.matrix(name, sum(sizes), inputs, bias)
        if matrix.output_signs is not None and any(size % RUN for size in sizes):
            raise self.tensors.refusal(f"fuses parts of {name} that its rotation mixes")
        ends = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
        return [matrix.take(slice(*bounds)) for bounds in pairwise(ends)]


def read_drafter(config: DFlashConfig, folder: Path, bits: int | None) -> DFlashCheckpoint:
    part, hidden, inner = _Part(folder, DRAFT, bits), config.hidden_size, config.intermediate_size
    # Quantised apart from the layers' own k and v rows, and what uzu uses for the context.
    context_kv = part.split("state_kv_projection", [2 * c.kv_heads * c.head_dim for c in config.layers], hidden)
    layers = []
    for index, shape in enumerate(config.layers):
        name = f"layers.{index}"
        fused = "qkvg_projection" if part.has(f"{name}.mixer.qkvg_projection") else "qkv_projection"
        up, gate = part.split(f"{name}.mlp.up_projection", [inner, inner], hidden)
        layers.append(
            LayerWeights(
                attention_norm=part.scales(f"{name}.pre_mixer_norm", hidden),
                qkv=[part.matrix(f"{name}.mixer.{fused}", (shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden)],
                context_kv=[context_kv[index]],
                q_norm=part.scales(f"{name}.mixer.query_norm", shape.head_dim),
                k_norm=part.scales(f"{name}.mixer.key_norm", shape.head_dim),
                out=part.matrix(f"{name}.mixer.out_projection", hidden, shape.heads * shape.head_dim),
                mlp_norm=part.scales(f"{name}.pre_mlp_norm", hidden),
                gate=gate,
                up=up,
                down=part.matrix(f"{name}.mlp.down_projection", hidden, inner),
                convolutions=tuple(
                    part.convolution(f"{name}.{x}_conv", shape, hidden) for x in ("mixer", "mlp") if shape.conv_taps
                ),
            )
        )
    fc = part.matrix("context_projection", hidden, len(config.target_layer_ids) * hidden)
    checkpoint = DFlashCheckpoint(
        config, fc, part.scales("context_norm", hidden), layers, part.scales("output_norm", hidden)
    )
    part.tensors.finish()
    return checkpoint


def read_weaver(content: dict[str, Any], folder: Path, bits: int | None) -> WeaverCheckpoint:
    bundle = Fields(folder / "config.json", content).section("speculator_config")
    fields, hidden = bundle.section("weaver_config"), bundle.section("draft_config").size("model_dim")
    rank, inner, eps = fields.size("model_dim"), fields.size("hidden_dim"), _norm_eps(fields, "norm_config")
    sizes = fields.size("num_heads"), fields.size("max_depth"), fields.size("candidate_pool_size")
    part, blocks = _Part(folder, WEAVER, bits), []
    for name in (f"blocks.{index}" for index in range(fields.size("num_layers"))):
        up, gate = part.split(f"{name}.mlp.up_projection", [inner, inner], rank, bias=True)
        blocks.append(
            BlockWeights(
                attention_norm=part.norm(f"{name}.pre_attention_norm", rank, eps),
                qkv=[part.matrix(f"{name}.qkv_projection", 3 * rank, rank)],
                out=part.matrix(f"{name}.out_projection", rank, rank),
                mlp_norm=part.norm(f"{name}.pre_mlp_norm", rank, eps),
                gate=gate,
                up=up,
                down=part.matrix(f"{name}.mlp.down_projection", rank, inner, bias=True),
            )
        )
    checkpoint = WeaverCheckpoint(
        WeaverConfig(hidden, rank, *sizes, _rope_base(fields)),
        state_norm=part.norm("hidden_state_norm", hidden, eps),
        state_in=part.matrix("hidden_state_projection", rank, hidden, bias=True),
        token_norm=part.norm("embedding_norm", hidden, eps),
        token_in=part.matrix("embedding_projection", rank, hidden, bias=True),
        positions=None,
        blocks=blocks,
        query_norm=part.norm("output_norm", rank, eps),
        query_out=part.matrix("query_projection", hidden, rank),
    )
    part.tensors.finish()
    return checkpoint
