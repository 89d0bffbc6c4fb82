"""A draft vocabulary: the target's LM head, cut down to the common tokens and to those in the context.

The whole head would cost a small drafter several times as much as its own weights.
"""

from collections import deque
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix, stack

MAX_CONTEXT_TOKENS = 128  # The latest so many tokens of the text that are outside the vocabulary are added to it.
# The whole head is used if over MAX_NEW_TOKENS of the last RECENT_TOKENS were new and outside the vocabulary. The text
# is then of another kind, such as another language.
RECENT_TOKENS = 64
MAX_NEW_TOKENS = 20
ROWS_AT_A_TIME = 2048  # limits the memory that unpacking the head takes


class DraftVocabulary:
    """The rows of the target's head for a fixed list of tokens. All sequences share it."""

    def __init__(self, tokens: Sequence[int], head: EmbeddingTable, backend: Backend, bits: int | None) -> None:
        """The rows of `tokens` are copied out of `head`, and quantized to `bits` unless that is None."""
        self._whole_head = head
        self._backend = backend
        self.members = frozenset(tokens)
        self.ids = mx.array(list(tokens), mx.int32)
        scale_dtype = mx.bfloat16 if backend.dtype == mx.float32 else backend.dtype
        parts = []
        for start in range(0, len(tokens), ROWS_AT_A_TIME):
            rows = self._rows(self.ids[start : start + ROWS_AT_A_TIME])
            if bits is not None:
                rows = rows.astype(scale_dtype).quantized(bits)
            mx.eval(rows.arrays)
            parts.append(rows)
        self.head = backend.embedding_table(stack(parts))

    def head_for(self, ids: mx.array) -> EmbeddingTable:
        """Return a head for some further tokens."""
        return self._backend.embedding_table(self._rows(ids))

    def _rows(self, ids: mx.array) -> Matrix:
        return Matrix(self._whole_head.rows(ids).astype(self._backend.dtype))


class DraftVocabularyHead:
    """The head for one sequence: the draft vocabulary, and then the sequence's context tokens.

    Attributes:
        ids: The token id of each column of the logits.
    """

    def __init__(self, vocabulary: DraftVocabulary) -> None:
        self._vocabulary = vocabulary
        self._seen = 0
        self._context_tokens: dict[int, None] = {}  # an ordered set, with the latest token last
        self._was_new: deque[bool] = deque(maxlen=RECENT_TOKENS)
        self._context_head: EmbeddingTable | None = None
        self.ids = vocabulary.ids

    @property
    def suits_text(self) -> bool:
        return self._was_new.count(True) <= MAX_NEW_TOKENS

    def update(self, tokens: Sequence[int]) -> None:
        """Add the context tokens of the text so far. Between two calls, the text may only grow."""
        has_changed = False
        for token in tokens[self._seen :]:
            is_outside = token not in self._vocabulary.members
            is_new = is_outside and token not in self._context_tokens
            self._was_new.append(is_new)
            if is_new:
                has_changed = True
            if is_outside:
                self._context_tokens.pop(token, None)
                self._context_tokens[token] = None
        self._seen = len(tokens)
        if has_changed:
            latest = list(self._context_tokens)[-MAX_CONTEXT_TOKENS:]
            self._context_tokens = dict.fromkeys(latest)
            context_ids = mx.array(latest, mx.int32)
            self.ids = mx.concatenate([self._vocabulary.ids, context_ids])
            self._context_head = self._vocabulary.head_for(context_ids)

    def __call__(self, hidden: mx.array) -> mx.array:
        """Return the logits `[rows, len(ids)]` of `hidden [rows, H]`."""
        logits = self._vocabulary.head(hidden)
        if self._context_head is None:
            return logits
        return mx.concatenate([logits, self._context_head(hidden)], axis=1)
