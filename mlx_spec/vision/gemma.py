"""The image encoder of Gemma 4."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from PIL.Image import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from mlx_spec.checkpoints.target import text_config
from mlx_spec.checkpoints.tower import TowerTensors
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.tower import Layer, TowerOps
from mlx_spec.vision.blocks import AxialRope, in_precision_of, run_blocks
from mlx_spec.vision.encoder import ImageTokens
from mlx_spec.vision.settings import processor_settings, tower_settings

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # The processor scales an image to the area of one of these.
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
DEFAULTS = {
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}


class GemmaEncoder:
    """An `ImageEncoder` in which the mean of each square of 3 by 3 patches becomes a token."""

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: object, backend: Backend) -> None:
        self.image_token = config["image_token_id"]
        self.is_bidirectional = text_config(config).get("use_bidirectional_attention") == "vision"
        self._begin_token = config["boi_token_id"]
        self._end_token = config["eoi_token_id"]
        self._hidden_size = text_config(config)["hidden_size"]
        self._folder = folder
        self._backend = backend
        self._settings = tower_settings(folder, config, DEFAULTS, SIZES)
        self._processor = Gemma4ImageProcessorPil(**processor_settings(folder))
        self._pool = self._settings["pooling_kernel_size"]
        self._token_side = self._settings["patch_size"] * self._pool

    def tokens(self, width: int, height: int, max_tokens: int | None) -> ImageTokens:
        count = math.prod(self._grid(width, height, max_tokens))
        return ImageTokens([self._begin_token, *[self.image_token] * count, self._end_token], None)

    def embed(self, image: Image, max_tokens: int | None) -> mx.array:
        rows, columns = self._grid(*image.size, max_tokens)
        resized = image.resize((columns * self._token_side, rows * self._token_side), self._processor.resample)
        padded = self._processor(resized, do_resize=False, return_tensors="np")["pixel_values"][0]
        patches = 2 * padded[: rows * columns * self._pool**2] - 1
        with in_precision_of(self._backend):
            return self._tower(mx.array(patches), rows, columns)

    def _grid(self, width: int, height: int, max_tokens: int | None) -> tuple[int, int]:
        if max_tokens is None:
            return self._grid_of_budget(width, height, self._processor.max_soft_tokens)
        grids = [self._grid_of_budget(width, height, budget) for budget in TOKEN_BUDGETS]
        return max((grid for grid in grids if math.prod(grid) <= max_tokens), key=math.prod, default=grids[0])

    def _grid_of_budget(self, width: int, height: int, budget: int) -> tuple[int, int]:
        patch_size = self._settings["patch_size"]
        height, width = get_aspect_ratio_preserving_size(height, width, patch_size, budget * self._pool**2, self._pool)
        longest = self._settings["position_embedding_size"] // self._pool
        return min(height // self._token_side, longest), min(width // self._token_side, longest)

    @cached_property
    def _tower(self) -> "GemmaTower":
        return GemmaTower(self._backend.tower_ops(), TowerTensors(self._folder), self._settings, self._hidden_size)


class GemmaTower:
    """Blocks like those of Gemma's language model, and then the pooling and a projection to `hidden_size`."""

    def __init__(self, ops: TowerOps, tensors: TowerTensors, settings: dict[str, Any], hidden_size: int) -> None:
        width = settings["hidden_size"]
        self._settings = settings
        self._project = ops.linear(tensors.matrix("patch_embedder.input_proj", width, 3 * settings["patch_size"] ** 2))
        positions = settings["position_embedding_size"]
        self._position_tables = tensors.take("patch_embedder.position_embedding_table", 2, positions, width)
        self._dtype = ops.dtype
        layers = range(settings["num_hidden_layers"])
        self._blocks = [GemmaVisionBlock(ops, tensors, f"encoder.layers.{index}", settings) for index in layers]
        self._standardization = None
        if settings["standardize"]:
            self._standardization = (tensors.take("std_bias", width), tensors.take("std_scale", width))
        self._out = ops.linear(tensors.matrix("embed_vision.embedding_projection", hidden_size, width))

    def __call__(self, patches: mx.array, rows: int, columns: int) -> mx.array:
        """Return the embeddings of a grid of tokens, whose `patches` come row by row."""
        settings = self._settings
        pool = settings["pooling_kernel_size"]
        width = settings["hidden_size"]
        across = self._position_tables[0, : columns * pool].astype(self._dtype)
        down = self._position_tables[1, : rows * pool].astype(self._dtype)
        x = self._project(patches, residual=(down[:, None] + across).reshape(-1, width))
        positions = np.indices((rows * pool, columns * pool)).reshape(2, -1)[::-1].T  # x, and then y
        x = run_blocks(self._blocks, x, AxialRope(positions, settings["head_dim"], settings["rope_theta"], parts=2))

        # The pooled values are too large for float16, and their standardization would cancel most digits of bfloat16.
        x = x.astype(mx.float32).reshape(rows, pool, columns, pool, width).mean(axis=(1, 3)) * math.sqrt(width)
        if self._standardization is not None:
            bias, scale = self._standardization
            x = (x - bias) * scale
        x = self._out(mx.fast.rms_norm(x.reshape(-1, width), None, settings["rms_norm_eps"]))
        mx.eval(x)
        return x


class GemmaVisionBlock:
    """Attention with normed heads and then a gated MLP, each between two RMS norms."""

    def __init__(self, ops: TowerOps, tensors: TowerTensors, name: str, settings: dict[str, Any]) -> None:
        width = settings["hidden_size"]
        inner = settings["intermediate_size"]
        dim = settings["head_dim"]
        query_width = settings["num_attention_heads"] * dim
        key_width = settings["num_key_value_heads"] * dim

        def norm(part: str, size: int = width) -> Layer:
            return ops.rms_norm(tensors.take(f"{name}.{part}.weight", size), settings["rms_norm_eps"])

        def linear(part: str, outputs: int, inputs: int) -> Layer:
            layer = ops.linear(tensors.matrix(f"{name}.{part}.linear", outputs, inputs))
            if not settings["use_clipped_linears"]:
                return layer
            before = _read_clamp(tensors, f"{name}.{part}.input")
            after = _read_clamp(tensors, f"{name}.{part}.output")
            return lambda x: after(layer(before(x)))

        self._ops = ops
        self._head_dim = dim
        self._before_attention = norm("input_layernorm")
        self._query = linear("self_attn.q_proj", query_width, width)
        self._key = linear("self_attn.k_proj", key_width, width)
        self._value = linear("self_attn.v_proj", key_width, width)
        self._query_norm = norm("self_attn.q_norm", dim)
        self._key_norm = norm("self_attn.k_norm", dim)
        self._value_norm = ops.rms_norm(mx.ones(dim), settings["rms_norm_eps"])
        self._out = linear("self_attn.o_proj", width, query_width)
        self._after_attention = norm("post_attention_layernorm")
        self._before_mlp = norm("pre_feedforward_layernorm")
        self._gate = linear("mlp.gate_proj", inner, width)
        self._up = linear("mlp.up_proj", inner, width)
        self._down = linear("mlp.down_proj", width, inner)
        self._after_mlp = norm("post_feedforward_layernorm")

    def __call__(self, x: mx.array, rope: AxialRope) -> mx.array:
        normed = self._before_attention(x)
        heads = (len(x), -1, self._head_dim)
        queries = rope(self._query_norm(self._query(normed).reshape(heads)))
        keys = rope(self._key_norm(self._key(normed).reshape(heads)))
        values = self._value_norm(self._value(normed).reshape(heads))
        x = x + self._after_attention(self._out(self._ops.attend(queries, keys, values, scale=1.0)))
        normed = self._before_mlp(x)
        return x + self._after_mlp(self._down(self._ops.gelu(self._gate(normed), self._up(normed))))


def _read_clamp(tensors: TowerTensors, name: str) -> Layer:
    least = float(tensors.take(f"{name}_min"))
    most = float(tensors.take(f"{name}_max"))
    return lambda x: mx.clip(x, least, most)
