"""A drafter's head, cut down to the tokens that replies mostly use and those of the text at hand.

The whole head would cost a small drafter several times its own weights.
"""

from collections import deque
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix, stack

GUESTS = 128  # tokens of the text that are not on the list: the latest so many
RECENT, MOST_STRANGERS = 64, 20  # with more new guests among so many tokens, the text is of another kind
CHUNK = 2048  # rows that are unpacked at a time


class DraftVocabulary:
    def __init__(self, tokens: Sequence[int], head: EmbeddingTable, backend: Backend, bits: int | None) -> None:
        self._head, self._backend = head, backend
        self.members, self.ids = frozenset(tokens), mx.array(list(tokens), mx.int32)
        parts = []
        for first in range(0, len(tokens), CHUNK):
            rows = self.rows(self.ids[first : first + CHUNK])
            parts.append(rows if bits is None else rows.astype(_narrow(backend.dtype)).quantized(bits))
            mx.eval(parts[-1].arrays)
        self.table = backend.embedding_table(stack(parts))

    def rows(self, ids: mx.array) -> Matrix:
        return Matrix(self._head.rows(ids).astype(self._backend.dtype))

    def with_guests(self, tokens: list[int]) -> tuple[mx.array, EmbeddingTable]:
        """The ids of all columns, and the head for those of the guests."""
        ids = mx.array(tokens, mx.int32)
        return mx.concatenate([self.ids, ids]), self._backend.embedding_table(self.rows(ids))


def _narrow(dtype: mx.Dtype) -> mx.Dtype:
    return mx.bfloat16 if dtype == mx.float32 else dtype


class DraftVocabularyHead:
    """The shortlist for one sequence, which may only grow."""

    def __init__(self, shortlist: DraftVocabulary) -> None:
        self._shortlist, self._read = shortlist, 0
        self._guests: dict[int, None] = {}  # the latest last
        self._strangers: deque[bool] = deque(maxlen=RECENT)
        self._guest_head: EmbeddingTable | None = None
        self.ids = shortlist.ids  # of the columns

    def suits(self, tokens: Sequence[int]) -> bool:
        """Take in the text so far, and say whether the shortlist serves it."""
        changed = False
        for token in tokens[self._read :]:
            is_guest = token not in self._shortlist.members
            self._strangers.append(is_guest and token not in self._guests)
            changed |= self._strangers[-1]
            if is_guest:
                self._guests.pop(token, None)
                self._guests[token] = None
        self._read = len(tokens)
        if changed:
            self._guests = dict.fromkeys(list(self._guests)[-GUESTS:])
            self.ids, self._guest_head = self._shortlist.with_guests(list(self._guests))
        return sum(self._strangers) <= MOST_STRANGERS

    def __call__(self, hidden: mx.array) -> mx.array:
        logits = self._shortlist.table(hidden)
        return logits if self._guest_head is None else mx.concatenate([logits, self._guest_head(hidden)], axis=1)
