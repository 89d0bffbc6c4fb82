"""The interface of an image encoder."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import mlx.core as mx

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageTokens(NamedTuple):
    """What an image becomes in a prompt."""

    tokens: list[int]  # They take the place of the one `image_token` that the chat template writes for an image.
    grid: tuple[int, int] | None  # the rows and columns of tokens if the model uses M-RoPE, and otherwise None


class ImageEncoder(Protocol):
    """A model's image processor and vision tower.

    `max_tokens` limits how often `image_token` occurs for one image, though no image is made smaller than the
    processor's least size. None stands for the family's default.

    Attributes:
        image_token: The token whose rows get the embeddings, in order.
        is_bidirectional: Whether an image's tokens all attend to each other in the language model's sliding layers.
    """

    image_token: int
    is_bidirectional: bool

    def tokens(self, width: int, height: int, max_tokens: int | None) -> ImageTokens:
        """Return the tokens of an image of this size. It reads no weights, and any thread may call it."""

    def embed(self, image: "Image", max_tokens: int | None) -> mx.array:
        """Return the evaluated embeddings of an upright 8-bit RGB image, `[count of image_token, hidden size]`.

        The first call reads the tower's weights. The caller must hold the engine's stream.
        """
