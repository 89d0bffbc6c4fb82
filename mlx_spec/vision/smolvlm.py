"""The image encoder of SmolVLM, whose architecture is Idefics3's."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from PIL.Image import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from mlx_spec.checkpoints.target import text_config
from mlx_spec.checkpoints.tower import TowerTensors
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import stack
from mlx_spec.kernels.select import on_gpu
from mlx_spec.kernels.tower import TowerOps
from mlx_spec.vision.blocks import VitBlock, VitWeights, in_precision_of, read_layer_norm, run_blocks
from mlx_spec.vision.encoder import ImageTokens
from mlx_spec.vision.settings import processor_settings, tower_settings

# Transformers leaves a setting out of a config if it has this value.
DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


class Tiling(NamedTuple):
    """The tiles that come before the whole image, and the processor's keywords that give them."""

    rows: int
    columns: int
    keywords: dict[str, Any]


NO_TILES = Tiling(0, 0, {"do_image_splitting": False})


class SmolVlmEncoder:
    """An `ImageEncoder` that cuts an image into square tiles, and adds the whole image at the size of one."""

    is_bidirectional = False

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: TokenizerWrapper, backend: Backend) -> None:
        self.image_token = config["image_token_id"]
        self._folder = folder
        self._backend = backend
        self._settings = tower_settings(folder, config, DEFAULTS, ("image_size",))
        self._processor = Idefics3ImageProcessorPil(**processor_settings(folder))
        self._tile_side = self._processor.max_image_size["longest_edge"]
        self._merge = config.get("scale_factor", 2)
        self._hidden_size = text_config(config)["hidden_size"]
        self._tile_tokens = (self._settings["image_size"] // self._settings["patch_size"] // self._merge) ** 2
        # Each tile takes a CPU about a second.
        self._tiles_by_default = on_gpu() and self._processor.do_image_splitting

        encode = partial(tokenizer.encode, add_special_tokens=False)
        numbers = range(1, self._processor.size.longest_edge // self._tile_side + 1)
        self._tile_labels = [[encode(f"<row_{row}_col_{column}>") for column in numbers] for row in numbers]
        self._whole_label = encode("<global-img>")
        self._separator = encode("<fake_token_around_image>")
        self._row_end = encode("\n")
        self._last_row_end = encode("\n\n")

    def tokens(self, width: int, height: int, max_tokens: int | None) -> ImageTokens:
        rows, columns, _ = self._tiling(width, height, max_tokens)
        tile = [self.image_token] * self._tile_tokens
        tokens = []
        for row in range(rows):
            for label in self._tile_labels[row][:columns]:
                tokens += [*self._separator, *label, *tile]
            tokens += self._last_row_end if row == rows - 1 else self._row_end
        return ImageTokens([*tokens, *self._separator, *self._whole_label, *tile, *self._separator], None)

    def embed(self, image: Image, max_tokens: int | None) -> mx.array:
        keywords = self._tiling(*image.size, max_tokens).keywords
        tiles = self._processor(image, do_pad=False, **keywords)["pixel_values"][0]
        with in_precision_of(self._backend):
            embeddings = mx.concatenate([self._tower(mx.array(tile)) for tile in tiles])
            mx.eval(embeddings)
        return embeddings

    def _tiling(self, width: int, height: int, max_tokens: int | None) -> Tiling:
        if max_tokens is None and not self._tiles_by_default:
            return NO_TILES
        for across in range(len(self._tile_labels), 1, -1):
            keywords = {"do_image_splitting": True, "size": {"longest_edge": across * self._tile_side}}
            count, rows, columns = self._processor.get_number_of_image_patches(height, width, keywords)
            if max_tokens is None or count * self._tile_tokens <= max_tokens:
                return Tiling(rows, columns, keywords)
        return NO_TILES

    @cached_property
    def _tower(self) -> "SmolVlmTower":
        tensors = TowerTensors(self._folder)
        return SmolVlmTower(self._backend.tower_ops(), tensors, self._settings, self._merge, self._hidden_size)


class SmolVlmTower:
    """SigLIP's ViT, and a projection of each square of `merge` by `merge` patches to `hidden_size`."""

    def __init__(
        self, ops: TowerOps, tensors: TowerTensors, settings: dict[str, Any], merge: int, hidden_size: int
    ) -> None:
        width = settings["hidden_size"]
        inner = settings["intermediate_size"]
        eps = settings["layer_norm_eps"]
        patch = settings["patch_size"]
        self._patch_size = patch
        self._side = settings["image_size"] // patch
        self._merge = merge
        self._project = ops.linear(tensors.convolution("embeddings.patch_embedding", width, 3, patch, patch))
        self._position_table = tensors.matrix("embeddings.position_embedding", self._side**2, width).dense(ops.dtype)
        self._blocks = []
        for index in range(settings["num_hidden_layers"]):
            name = f"encoder.layers.{index}"
            qkv = [tensors.matrix(f"{name}.self_attn.{part}_proj", width, width, has_bias=True) for part in "qkv"]
            weights = VitWeights(
                read_layer_norm(ops, tensors, f"{name}.layer_norm1", width, eps),
                stack(qkv),
                tensors.matrix(f"{name}.self_attn.out_proj", width, width, has_bias=True),
                read_layer_norm(ops, tensors, f"{name}.layer_norm2", width, eps),
                tensors.matrix(f"{name}.mlp.fc1", inner, width, has_bias=True),
                tensors.matrix(f"{name}.mlp.fc2", width, inner, has_bias=True),
            )
            self._blocks.append(VitBlock(ops, weights, settings["num_attention_heads"]))
        self._norm = read_layer_norm(ops, tensors, "post_layernorm", width, eps)
        self._out = ops.linear(tensors.matrix("connector.modality_projection.proj", hidden_size, width * merge**2))

    def __call__(self, tile: mx.array) -> mx.array:
        """Return the embeddings of `tile [channels, height, width]`."""
        side = self._side
        patch = self._patch_size
        patches = tile[:, : side * patch, : side * patch].reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4)
        x = self._project(patches.reshape(side**2, -1), residual=self._position_table)
        x = self._norm(run_blocks(self._blocks, x, rope=None))
        squares = side // self._merge
        x = x.reshape(squares, self._merge, squares, self._merge, -1).swapaxes(1, 2)
        x = self._out(x.reshape(squares**2, -1))
        mx.eval(x)
        return x
