"""What a loaded model needs to see: its encoder, which is opened at the first image, and its latest embeddings."""

import threading
from collections.abc import Callable, Sequence

import mlx.core as mx
from cachetools import LRUCache

from mlx_spec.errors import MlxSpecError
from mlx_spec.images.parts import InputImage
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.mrope import Grid
from mlx_spec.vision.encoder import ImageEncoder, ImageTokens

KEPT_IMAGES = 8  # The embeddings of 2,048 tokens take 17 MB in the 9B.
NO_ENCODER = "Remove the image, or use a model that has yes under images in `mlx-spec models`."


class CannotSee(MlxSpecError):
    """The model cannot be shown an image. The message says what to do."""


class Vision:
    """Any thread may ask for the encoder. Only the engine's stream may embed."""

    def __init__(
        self,
        open_encoder: Callable[[], ImageEncoder] | None = None,
        backend: Backend | None = None,
        mrope_sections: Sequence[int] = (),
    ) -> None:
        """Without the arguments, the model cannot see."""
        self._open_encoder = open_encoder
        self._backend = backend
        self._mrope_sections = tuple(mrope_sections)
        self._lock = threading.Lock()
        self._encoder: ImageEncoder | None = None
        self._embeddings: LRUCache[tuple[bytes, int | None], mx.array] = LRUCache(KEPT_IMAGES)

    def encoder(self) -> ImageEncoder:
        """Return the encoder, or raise `CannotSee`. Its weights are not read before it embeds an image."""
        if self._open_encoder is None:
            raise CannotSee(NO_ENCODER)
        with self._lock:
            if self._encoder is None:
                try:
                    self._encoder = self._open_encoder()
                except MlxSpecError as error:
                    raise CannotSee(str(error)) from error
            return self._encoder

    def grid(self, tokens: ImageTokens) -> Grid | None:
        return None if tokens.grid is None else Grid(*tokens.grid, self._mrope_sections)

    def embed(self, image: InputImage, max_tokens: int | None, rows: slice) -> mx.array:
        """Return some rows of an image's embeddings. The encoder runs only if it has not lately seen the image."""
        key = (image.digest, max_tokens)
        if key not in self._embeddings:
            assert self._backend is not None
            self._backend.expect_slow_round()
            self._embeddings[key] = self.encoder().embed(image.pixels(), max_tokens)
        return self._embeddings[key][rows]
