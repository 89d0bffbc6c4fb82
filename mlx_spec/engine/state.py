"""The committed state of one sequence: its tokens, the target's cache and the drafter's state."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.engine.protocols import CacheCheckpoint, Drafter, Target, VerifyInput, VerifyOutput
from mlx_spec.engine.settings import KVQuantization
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.memory import held_bytes

MAX_CHECKPOINTS = 4  # each may hold a copy of all recurrent states


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class SequenceState:
    """All that has been committed for a sequence.

    A state can outlive its request. A later request reuses it for as long as its prompt starts with the same tokens.

    Attributes:
        tokens: The committed tokens, without those that came in a caller's `prompt_cache`.
        cache: The target's cache.
        drafter: The drafter that follows this sequence, if any.
        draft_state: That drafter's state.
        quantization: How the cache is quantized, or will be when it is long enough.
    """

    def __init__(self, target: Target, drafter: Drafter | None) -> None:
        self.tokens: list[int] = []
        self.cache = target.make_cache()
        self.drafter = drafter
        self.draft_state = None if drafter is None else drafter.start()
        self.quantization: KVQuantization | None = None
        self._checkpoints: list[CacheCheckpoint] = []
        self._has_pending_pass = False

    @property
    def nbytes(self) -> int:
        total = self.cache.nbytes
        for checkpoint in self._checkpoints:
            total += held_bytes(checkpoint.states.values())
        if self.draft_state is not None:
            total += self.draft_state.nbytes
        return total

    def fork(self) -> "SequenceState":
        """Return an independent copy."""
        other = copy.copy(self)
        other.tokens = list(self.tokens)
        other.cache = self.cache.fork()
        other.discard_pass()
        other._checkpoints = list(self._checkpoints)
        if self.draft_state is not None:
            other.draft_state = self.draft_state.fork()
        return other

    def checkpoint(self) -> None:
        """Make it possible to rewind to the present length, even if the cache cannot be truncated."""
        if self.cache.can_rewind:
            return
        if any(checkpoint.length == self.cache.length for checkpoint in self._checkpoints):
            return
        if len(self._checkpoints) == MAX_CHECKPOINTS:
            del self._checkpoints[1]  # The first is kept, because it ends the system prompt that many requests share.
        self._checkpoints.append(self.cache.checkpoint())

    def reusable(self, prompt: Sequence[int]) -> int:
        """Return how many tokens of `prompt` need no prefill. The last token always does, for its logits."""
        shared = min(common_prefix_length(self.tokens, prompt), len(prompt) - 1)
        if shared == len(self.tokens) or self.cache.can_rewind:
            return shared
        lengths = [checkpoint.length for checkpoint in self._checkpoints if checkpoint.length <= shared]
        return max(lengths, default=0)

    def rewind(self, length: int) -> None:
        """Go back to `length` tokens. It must be a result of `reusable`, and above 0."""
        self.discard_pass()
        if length >= len(self.tokens):
            return
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.length <= length]
        if self.cache.can_rewind:
            self.cache.rewind(CacheCheckpoint(length, states={}))
        else:
            self.cache.rewind(self._checkpoints[-1])
        del self.tokens[length:]
        if self.draft_state is not None:
            self.draft_state.rewind(length)

    def discard_pass(self) -> None:
        """Forget a pass that was never committed. One is left over when a reply ends while its next pass is queued."""
        if self._has_pending_pass:
            self.cache.commit([])
            self._has_pending_pass = False

    def verify_input(self, tree: Tree, scored: int, queued_token: mx.array | None = None) -> VerifyInput:
        """Begin a pass over `tree`, in which the last `scored` nodes get logits, and return its input."""
        self._has_pending_pass = True
        target_layer_ids = () if self.drafter is None else self.drafter.target_layer_ids
        return VerifyInput(self.cache, tree, scored, target_layer_ids, queued_token)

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
