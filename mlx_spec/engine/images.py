"""Images as the engine sees them: spans of a prompt's tokens, whose embeddings come from a vision encoder."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.mrope import Grid, MRope

# A span's passes do not depend on the batch or on `prefill_step_size`, so its rounding does not either.
MAX_PASS_ROWS = 1024
DIGEST_BYTES = 16


class ImageSpan(NamedTuple):
    """A run of placeholder tokens. It stands for an image, or for one tile of it.

    Attributes:
        start: The index of its first token in the prompt.
        length: The number of its tokens.
        digest: A positive hash of all that its embeddings depend on.
        is_bidirectional: Whether its tokens also attend to its later ones, in the layers that have a sliding window.
        grid: Its shape, if the model uses M-RoPE.
    """

    start: int
    length: int
    digest: int
    is_bidirectional: bool = False
    grid: Grid | None = None

    @property
    def end(self) -> int:
        return self.start + self.length

    def pass_end(self, start: int) -> int:
        """Return the end of the pass that begins at `start`, within this span."""
        return self.end if self.is_bidirectional else min(self.end, start + MAX_PASS_ROWS)


class PromptImage(NamedTuple):
    """A span, and a function that returns its embeddings `[length, hidden_size]`. That may run the encoder."""

    span: ImageSpan
    embed: Callable[[], mx.array]


class ImageRows(NamedTuple):
    """What a pass over an image's tokens needs. `embeddings` is `[rows, hidden_size]`."""

    embeddings: mx.array
    is_bidirectional: bool


def prefix_key(tokens: list[int], spans: Sequence[ImageSpan], salt: bytes = b"") -> list[int]:
    """Return the tokens as the prefix cache compares them. An image's first token is replaced by minus its digest.

    So a common prefix ends where two images differ, although their placeholders are the same. With a `salt`, the
    very first token is replaced by a hash too, so that prompts with different salts have no common prefix.
    """
    if not spans and not salt:
        return tokens
    key = list(tokens)
    for span in spans:
        if span.start < len(key):
            key[span.start] = -span.digest
    if salt and key:
        key[0] = -digest_of((salt, key[0]))
    return key


def digest_of(value: object) -> int:
    """Return a positive hash of the `repr` of `value`."""
    return 1 + int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:DIGEST_BYTES])


def without_images(tokens: list[int], spans: Iterable[ImageSpan]) -> list[int]:
    text = list(tokens)
    for span in sorted(spans, reverse=True):
        del text[span.start : span.end]
    return text


def mrope_of(spans: Iterable[ImageSpan]) -> MRope | None:
    """Return the positions of a sequence with these spans, or None if each token's position is its index."""
    grids = {span.start: span.grid for span in spans if span.grid is not None}
    return MRope(grids) if grids else None
