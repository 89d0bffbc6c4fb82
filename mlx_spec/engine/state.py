"""The committed state of one sequence: its tokens, the target's cache and the drafter's state."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.cache import FULL_CACHE, CacheCheckpoint, CacheSettings, TargetCache
from mlx_spec.engine.images import ImageRows, ImageSpan, mrope_of, prefix_key
from mlx_spec.engine.protocols import NEWEST_STATE, Drafter, Target, VerifyInput, VerifyOutput
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.kv_cache import DROP_INTERVAL, Snapshot
from mlx_spec.kernels.memory import held_bytes
from mlx_spec.kernels.mrope import Grid, MRope

MAX_CHECKPOINTS = 4  # Each may hold a copy of all recurrent states. The latest prompt can ask for more.
COMPARED_AT_ONCE = 512  # tokens


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    start = 0
    while start < shorter and first[start : start + COMPARED_AT_ONCE] == second[start : start + COMPARED_AT_ONCE]:
        start += COMPARED_AT_ONCE
    return next((index for index in range(start, shorter) if first[index] != second[index]), shorter)


class ResumePoints(NamedTuple):
    """The lengths to which a state can be rewound.

    Attributes:
        tokens: The state's `prefix_key`.
        checkpoints: The lengths of its cache checkpoints, or None if it needs none.
        earliest: The least length. A quantized cache cannot go back to before it was quantized.
    """

    tokens: list[int]
    checkpoints: list[int] | None
    earliest: int

    def reusable(self, prompt: Sequence[int]) -> int:
        """Return how many tokens of `prompt` need no prefill. The last token always does, for its logits."""
        shared = min(common_prefix_length(self.tokens, prompt), len(prompt) - 1)
        if shared < len(self.tokens) and self.checkpoints is not None:
            shared = max((length for length in self.checkpoints if length <= shared), default=0)
        return shared if shared >= self.earliest else 0


class SequenceState:
    """All that has been committed for a sequence.

    A state can outlive its request. A later request reuses it for as long as its prompt starts with the same tokens.

    Attributes:
        tokens: The committed tokens, without those that came in a caller's `prompt_cache`.
        images: The spans of the images in the latest prompt. Some may lie beyond `tokens`.
        salt: The prompt's salt, which is a part of the `prefix_key`.
        cache: The target's cache.
        drafter: The drafter that follows this sequence, if any.
        draft_state: That drafter's state.
        settings: How the cache saves memory.
    """

    def __init__(self, target: Target, drafter: Drafter | None, settings: CacheSettings = FULL_CACHE) -> None:
        self.tokens: list[int] = []
        self.images: Sequence[ImageSpan] = ()
        self.salt = b""
        self.cache = target.make_cache(settings)
        self.drafter = drafter
        self.draft_state = None if drafter is None else drafter.start(settings.size_limit)
        self.settings = settings
        self._target = target
        self._checkpoints: list[CacheCheckpoint] = []
        self._quantized_at = 0  # the number of tokens when the cache was quantized, or 0 until then
        self._has_pending_pass = False

    @property
    def nbytes(self) -> int:
        total = self.cache.nbytes
        for checkpoint in self._checkpoints:
            total += held_bytes(checkpoint.states.values())
        if self.draft_state is not None:
            total += self.draft_state.nbytes
        return total

    @property
    def target_layer_ids(self) -> Sequence[int]:
        return () if self.drafter is None else self.drafter.target_layer_ids

    @property
    def prefills_last_token_alone(self) -> bool:
        """Whether a prompt is prefilled sooner that way. A drafter that reads every position needs all layers."""
        return self._target.prefills_faster_without_logits and set(self.target_layer_ids) <= {NEWEST_STATE}

    @property
    def prefix_key(self) -> list[int]:
        return prefix_key(self.tokens, self.images, self.salt)

    @property
    def resume_points(self) -> ResumePoints:
        checkpoints = None if self.cache.can_rewind else [checkpoint.length for checkpoint in self._checkpoints]
        return ResumePoints(self.prefix_key, checkpoints, self._quantized_at)

    def fork(self, length: int | None = None) -> "SequenceState":
        """Return an independent copy. With `length`, which must suit `rewind`, only so many tokens are copied."""
        other = copy.copy(self)
        other.tokens = self.tokens[:length]
        is_shorter = len(other.tokens) < len(self.tokens)
        if is_shorter:
            other._checkpoints = self._checkpoints_up_to(len(other.tokens))
            other.cache = self.cache.fork(other._last_checkpoint(len(other.tokens)))
        else:
            other._checkpoints = list(self._checkpoints)
            other.cache = self.cache.fork()
        other.discard_pass()
        if self.draft_state is not None:
            other.draft_state = self.draft_state.fork(len(other.tokens))
        if is_shorter:
            other.rewind_drafter()
        return other

    def snapshot(self) -> Snapshot:
        """Return all that has been committed, with the checkpoints and the drafter's state."""
        self.discard_pass()
        return {
            "tokens": mx.array(self.tokens, mx.int32),
            **({"images": list(self.images)} if self.images else {}),
            "quantized_at": self._quantized_at,
            "cache": self.cache.snapshot(),
            "checkpoints": [self.cache.snapshot(checkpoint) for checkpoint in self._checkpoints],
            "drafter": None if self.draft_state is None else self.draft_state.snapshot(),
        }

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Fill this new state from the `snapshot` of one that has the same target, drafter and settings."""
        self.tokens = snapshot["tokens"].tolist()
        spans = (ImageSpan(*fields) for fields in snapshot.get("images", ()))
        self.images = [span._replace(grid=span.grid and Grid(*span.grid)) for span in spans]
        self._quantized_at = snapshot["quantized_at"]
        self.cache = self._restored_cache(snapshot["cache"])
        self._checkpoints = [self._restored_cache(saved).checkpoint() for saved in snapshot["checkpoints"]]
        if self.draft_state is not None:
            self.draft_state.restore_snapshot(snapshot["drafter"])

    def _restored_cache(self, snapshot: Snapshot) -> TargetCache:
        cache = self._target.make_cache(self.settings)
        quantization = self.settings.quantization
        if quantization is not None and self._quantized_at:
            cache.quantize(quantization.group_size, quantization.bits)
        cache.restore_snapshot(snapshot)
        return cache

    def checkpoint(self, protected: Collection[int] = ()) -> None:
        """Make it possible to rewind to the present length, even if the cache cannot be truncated.

        Older checkpoints make room, except for those at the lengths `protected`.
        """
        lengths = [checkpoint.length for checkpoint in self._checkpoints]
        if self.cache.can_rewind or self.cache.length in lengths:
            return
        # The first is kept, because it ends the system prompt that many requests share.
        spare = [length for length in lengths[1:] if length not in protected]
        removed = spare[: max(0, len(lengths) + 1 - MAX_CHECKPOINTS)]
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.length not in removed]
        self._checkpoints.append(self.cache.checkpoint())

    def rewind(self, length: int) -> None:
        """Go back to `length` tokens. It must be a result of `resume_points.reusable`, and above 0."""
        self.discard_pass()
        if length >= len(self.tokens):
            return
        self._checkpoints = self._checkpoints_up_to(length)
        self.cache.rewind(self._last_checkpoint(length))
        del self.tokens[length:]
        self.rewind_drafter()

    def rewind_drafter(self) -> None:
        """Have the drafter forget what it has seen beyond the committed tokens."""
        if self.draft_state is not None:
            self.draft_state.rewind(len(self.tokens))

    def _checkpoints_up_to(self, length: int) -> list[CacheCheckpoint]:
        return [checkpoint for checkpoint in self._checkpoints if checkpoint.length <= length]

    def _last_checkpoint(self, length: int) -> CacheCheckpoint:
        """Return the checkpoint that takes the cache back to `length`. There must be no later ones."""
        return CacheCheckpoint(length, states={}) if self.cache.can_rewind else self._checkpoints[-1]

    def _compress(self, mrope: MRope | None) -> None:
        """Quantize the cache and cut it down to its budget, if it has reached the length for that."""
        quantization = self.settings.quantization
        if quantization is not None and not self._quantized_at and self.cache.length >= quantization.start:
            self.cache.quantize(quantization.group_size, quantization.bits)
            self._quantized_at = len(self.tokens)
            self._checkpoints = []
        if self.settings.budget is not None and self.cache.length % DROP_INTERVAL == 0:
            length = self.cache.length
            self.settings.budget.evict(self.cache, length if mrope is None else length + mrope.offset_at(length))

    def rows_that_fit(self, rows: int) -> int:
        """Return how many of `rows` consecutive positions the next pass may take before the cache has to change."""
        return self.settings.positions_that_fit(self.cache.length, rows)

    def discard_pass(self) -> None:
        """Forget a pass that was never committed. One is left over when a reply ends while its next pass is queued."""
        if self._has_pending_pass:
            self.cache.commit([])
            self._has_pending_pass = False

    def verify_input(
        self, tree: Tree, scored: int, queued_token: mx.array | None = None, image: ImageRows | None = None
    ) -> VerifyInput:
        """Begin a pass over `tree`, in which the last `scored` nodes get logits, and return its input."""
        mrope = mrope_of(self.images)
        self._compress(mrope)
        self._has_pending_pass = True
        return VerifyInput(self.cache, tree, scored, self.target_layer_ids, queued_token, image, mrope)

    def commit(self, tree: Tree, output: VerifyOutput, path: Sequence[int]) -> None:
        """Keep the nodes `path` of a verified tree, and show the drafter their hidden states."""
        self.commit_to_cache(tree, path)
        self.show_drafter(output, path)

    def commit_to_cache(self, tree: Tree, path: Sequence[int]) -> None:
        """Do the target's half of `commit`."""
        self.cache.commit(path)
        self.tokens.extend(tree.tokens[node] for node in path)
        self._has_pending_pass = False

    def show_drafter(self, output: VerifyOutput, path: Sequence[int]) -> None:
        """Do the drafter's half of `commit`."""
        if not path or self.draft_state is None or output.aux_hidden is None or output.final_hidden is None:
            return
        is_contiguous = path[-1] == len(path) - 1
        rows = slice(len(path)) if is_contiguous else mx.array(list(path))
        self.draft_state.observe(output.aux_hidden[rows], output.final_hidden[rows])
