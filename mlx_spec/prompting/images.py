"""The images of one prompt, from the parts of its messages to the spans of its tokens."""

import logging
from dataclasses import replace
from functools import partial
from itertools import groupby

from mlx_spec.engine.images import ImageSpan, PromptImage, digest_of
from mlx_spec.errors import ArgumentError, ImageError
from mlx_spec.formats.attachments import describe_part, image_mark
from mlx_spec.images.parts import InputImage, Part, has_low_detail, is_image_part, read_part
from mlx_spec.options import ResolvedOptions
from mlx_spec.prompting.chat_template import RenderedPrompt
from mlx_spec.prompting.length_guard import check_length
from mlx_spec.vision.model_vision import CannotSee

logger = logging.getLogger(__name__)

LOW_DETAIL_TOKENS = 256  # In Qwen, that is the 512 by 512 pixels that OpenAI gives such an image.
CANNOT_SEE_NOTE = "[An image was here, but this model cannot see images.]"


class PromptImages:
    """Collects the images while the messages are normalized, and then gives each its tokens."""

    def __init__(self, options: ResolvedOptions) -> None:
        self._options = options
        self._vision = options.model.vision
        self._images: list[tuple[InputImage, int | None]] = []  # each with the limit on its tokens
        self._least_tokens = 0

    def text_for(self, part: Part, is_just_attached: bool) -> str:
        """Serve as the `show_part` of `normalize_messages`.

        An image that cannot be shown is refused only if the user has just attached it. Any other gets a note in its
        place, because a client sends it again with every later turn.
        """
        if not is_image_part(part):
            return describe_part(part, is_just_attached)
        try:
            encoder = self._vision.encoder()
            image = read_part(part)
        except CannotSee as error:
            if is_just_attached:
                raise ArgumentError(f"{self._options.model.name} cannot see images. {error}") from error
            return CANNOT_SEE_NOTE
        except ImageError as error:
            if is_just_attached:
                raise
            logger.warning(f"The model gets a note in place of an image. {error}")
            return f"[An image was here, but it could not be shown. {error}]"
        if self._options.prompt_cache is not None:
            raise ArgumentError("A prompt_cache cannot hold images. Leave it out, or use Chat.")
        limits = [self._options.max_image_tokens, *([LOW_DETAIL_TOKENS] if has_low_detail(part) else [])]
        lengths = {limit: len(encoder.tokens(*image.size, limit).tokens) for limit in limits}
        limit = min(lengths, key=lengths.__getitem__)
        self._least_tokens += lengths[limit]
        check_length(self._least_tokens, self._options.model.context_length)
        self._images.append((replace(image, digest=self._options.salt + image.digest), limit))
        return image_mark(len(self._images) - 1)

    def expand(self, rendered: RenderedPrompt) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Replace the placeholder that the template has written for each image by all the image's tokens."""
        if not self._images:
            return rendered.tokens, ()
        encoder = self._vision.encoder()
        places = [index for index, token in enumerate(rendered.tokens) if token == encoder.image_token]
        if len(places) != len(rendered.image_numbers):
            raise ArgumentError(
                f"The chat template shows {len(places)} of these {len(rendered.image_numbers)} images. "
                "Use the model's own template."
            )
        tokens: list[int] = []
        spans: list[PromptImage] = []
        start = 0
        for place, number in zip(places, rendered.image_numbers, strict=True):
            tokens += rendered.tokens[start:place]
            spans += self._append(*self._images[number], tokens)
            start = place + 1
        return tokens + rendered.tokens[start:], tuple(spans)

    def _append(self, image: InputImage, max_tokens: int | None, tokens: list[int]) -> list[PromptImage]:
        """Add an image's tokens to `tokens`, and return a span for each of its tiles."""
        vision = self._vision
        encoder = vision.encoder()
        own = encoder.tokens(*image.size, max_tokens)
        spans = []
        row = 0
        for token, run in groupby(own.tokens):
            length = len(list(run))
            if token == encoder.image_token:
                digest = digest_of((image.digest, max_tokens, own, row))
                grid = vision.grid(own)
                span = ImageSpan(len(tokens), length, digest, encoder.is_bidirectional, grid)
                spans.append(PromptImage(span, partial(vision.embed, image, max_tokens, slice(row, row + length))))
                row += length
            tokens += [token] * length
        return spans
