"""The layout in which an M5 stores a 4-bit matrix, so that one tensor operation reads one contiguous block.

`metal/matmul_weights.metal` describes the layout. It takes the same bytes as MLX's, apart from the padding of the last
tile. MLX's own matmul cannot read it.
"""

from dataclasses import replace

import mlx.core as mx

from mlx_spec.kernels.matrix import Matrix

TILE_COLUMNS = 64
TILED_BITS = 4
CODES_PER_WORD = 8


class TiledMatrix:
    """A quantized matrix in tiles.

    Args:
        matrix: The weights in MLX's layout, with scales and biases of 16 bits. They are not kept.
        gated: Whether `matrix` holds a gate projection and then an up projection. A tile then has 32 columns of each.

    Attributes:
        tiles: uint32 `[tiles, groups, words]`.
    """

    def __init__(self, matrix: Matrix, gated: bool) -> None:
        assert matrix.scales is not None and matrix.biases is not None
        outputs, groups = matrix.scales.shape
        self._parts = 2 if gated else 1
        self._width = outputs // self._parts
        self._dtype = matrix.scales.dtype
        codes = matrix.weight.reshape(outputs, groups, -1)
        scales_and_biases = mx.stack([matrix.scales, matrix.biases], axis=-1).view(mx.uint32)
        self.tiles = mx.concatenate([self._by_tile(codes), self._by_tile(scales_and_biases)], axis=2)
        self._other_fields = replace(matrix, weight=self.tiles, scales=None, biases=None)

    def in_mlx_layout(self, after: mx.array | None = None) -> Matrix:
        """Return a lazy copy in MLX's layout.

        If `after` is given, the copy waits for that array. Otherwise MLX could copy many layers before it used any.
        """
        tiles = self.tiles if after is None else mx.depends(self.tiles, after)
        code_words = TILE_COLUMNS * self._other_fields.group_size // CODES_PER_WORD
        # The codes are moved as 64-bit values, which halves the work of the copy.
        codes = self._by_output(tiles.view(mx.uint64)[..., : code_words // 2]).view(mx.uint32)
        scales_and_biases = tiles.view(self._dtype)[..., 2 * code_words :]
        scales = self._by_output(scales_and_biases[..., 0::2])
        biases = self._by_output(scales_and_biases[..., 1::2])
        return replace(self._other_fields, weight=codes, scales=scales, biases=biases)

    def _by_tile(self, array: mx.array) -> mx.array:
        """Turn `[outputs, groups, n]` into `[tiles, groups, TILE_COLUMNS * n]`."""
        _, groups, n = array.shape
        span = TILE_COLUMNS // self._parts
        array = array.reshape(self._parts, self._width, groups, n)
        if padding := -self._width % span:
            array = mx.pad(array, [(0, 0), (0, padding), (0, 0), (0, 0)])
        return mx.unflatten(array, 1, (-1, span)).transpose(1, 3, 0, 2, 4).flatten(2)

    def _by_output(self, array: mx.array) -> mx.array:
        """Turn `[tiles, groups, TILE_COLUMNS * n]` into a contiguous `[outputs, groups * n]`."""
        tiles, groups, _ = array.shape
        span = TILE_COLUMNS // self._parts
        array = array.reshape(tiles, groups, self._parts, span, -1).transpose(2, 0, 3, 1, 4)
        array = array.reshape(self._parts, tiles * span, -1)[:, : self._width]
        return mx.contiguous(array.flatten(0, 1))
