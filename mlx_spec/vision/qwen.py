"""The image encoder of Qwen3.5 and its successors, Qwen4 among them."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from PIL.Image import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from mlx_spec.checkpoints.tower import TowerTensors
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.tower import TowerOps
from mlx_spec.vision.blocks import AxialRope, VitBlock, VitWeights, in_precision_of, read_layer_norm, run_blocks
from mlx_spec.vision.encoder import ImageTokens
from mlx_spec.vision.settings import processor_settings, tower_settings

DEFAULT_MAX_TOKENS = 2048  # The processor's own limit would make 11,844 tokens of a 12-megapixel photo.
MAX_ASPECT_RATIO = 200  # The processor refuses a thinner image, so such a one is stretched to this.
NORM_EPS = 1e-6
SIZES = ("hidden_size", "intermediate_size", "num_heads", "depth", "num_position_embeddings", "out_hidden_size")
DEFAULTS = {"rope_theta": 10000.0, "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}


class QwenEncoder:
    """An `ImageEncoder` in which each square of 2 by 2 patches becomes a token."""

    is_bidirectional = False

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: object, backend: Backend) -> None:
        self.image_token = config["image_token_id"]
        self._folder = folder
        self._backend = backend
        self._settings = tower_settings(folder, config, DEFAULTS, SIZES)
        self._processor = Qwen2VLImageProcessorPil(**processor_settings(folder))
        self._token_side = self._settings["patch_size"] * self._settings["spatial_merge_size"]

    def tokens(self, width: int, height: int, max_tokens: int | None) -> ImageTokens:
        rows, columns = self._grid(width, height, max_tokens)
        return ImageTokens([self.image_token] * (rows * columns), (rows, columns))

    def embed(self, image: Image, max_tokens: int | None) -> mx.array:
        rows, columns = self._grid(*image.size, max_tokens)
        resized = image.resize((columns * self._token_side, rows * self._token_side), self._processor.resample)
        patches = self._processor(resized, do_resize=False, return_tensors="np")["pixel_values"]
        with in_precision_of(self._backend):
            return self._tower(mx.array(patches), rows, columns)

    def _grid(self, width: int, height: int, max_tokens: int | None) -> tuple[int, int]:
        side = self._token_side
        size = self._processor.size
        limit = max(DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens, math.ceil(size.shortest_edge / side**2))
        shortest = math.ceil(max(width, height) / MAX_ASPECT_RATIO)
        max_pixels = min(size.longest_edge, limit * side**2)
        height, width = smart_resize(max(height, shortest), max(width, shortest), side, size.shortest_edge, max_pixels)
        rows = height // side
        columns = width // side
        # Where the processor has rounded the short side up, the long side may have to give way.
        if rows > columns:
            return min(rows, limit // columns), columns
        return rows, min(columns, limit // rows)

    @cached_property
    def _tower(self) -> "QwenTower":
        return QwenTower(self._backend.tower_ops(), TowerTensors(self._folder), self._settings)


class QwenTower:
    """A ViT with a table of positions that is resized for each image, RoPE, and an MLP that merges patches."""

    def __init__(self, ops: TowerOps, tensors: TowerTensors, settings: dict[str, Any]) -> None:
        width = settings["hidden_size"]
        inner = settings["intermediate_size"]
        self._dtype = ops.dtype
        self._merge = settings["spatial_merge_size"]
        self._head_dim = width // settings["num_heads"]
        self._rope_base = settings["rope_theta"]

        window = (settings["temporal_patch_size"], settings["patch_size"], settings["patch_size"])
        self._project = ops.linear(tensors.convolution("patch_embed.proj", width, 3, *window))
        side = math.isqrt(settings["num_position_embeddings"])
        self._position_table = tensors.matrix("pos_embed", side**2, width).dense().reshape(side, side, width)
        self._blocks = []
        for index in range(settings["depth"]):
            name = f"blocks.{index}"
            weights = VitWeights(
                read_layer_norm(ops, tensors, f"{name}.norm1", width, NORM_EPS),
                tensors.matrix(f"{name}.attn.qkv", 3 * width, width, has_bias=True),
                tensors.matrix(f"{name}.attn.proj", width, width, has_bias=True),
                read_layer_norm(ops, tensors, f"{name}.norm2", width, NORM_EPS),
                tensors.matrix(f"{name}.mlp.linear_fc1", inner, width, has_bias=True),
                tensors.matrix(f"{name}.mlp.linear_fc2", width, inner, has_bias=True),
            )
            self._blocks.append(VitBlock(ops, weights, settings["num_heads"]))
        merged = width * self._merge**2
        self._norm = read_layer_norm(ops, tensors, "merger.norm", width, NORM_EPS)
        self._up = ops.linear(tensors.matrix("merger.linear_fc1", merged, merged, has_bias=True))
        self._down = ops.linear(tensors.matrix("merger.linear_fc2", settings["out_hidden_size"], merged, has_bias=True))
        tensors.check_all_used()

    def __call__(self, patches: mx.array, rows: int, columns: int) -> mx.array:
        """Return the embeddings of a grid of tokens. The patches of each token follow one another in `patches`."""
        merge = self._merge
        token_row, token_column, row, column = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        positions = np.stack([token_row * merge + row, token_column * merge + column], axis=1)
        table = _resize(_resize(self._position_table, rows * merge).swapaxes(0, 1), columns * merge)
        added = table[mx.array(positions[:, 1]), mx.array(positions[:, 0])]
        x = self._project(patches, residual=added.astype(self._dtype))
        x = run_blocks(self._blocks, x, AxialRope(positions, self._head_dim, self._rope_base, parts=1))
        x = self._down(nn.gelu(self._up(self._norm(x).reshape(rows * columns, -1))))
        mx.eval(x)
        return x


def _resize(table: mx.array, length: int) -> mx.array:
    """Interpolate the first axis of `table` linearly to `length` entries. The first and the last stay as they are."""
    places = np.linspace(0, len(table) - 1, length)
    weights = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(len(table))))
    return mx.tensordot(mx.array(weights, mx.float32), table, axes=1)
