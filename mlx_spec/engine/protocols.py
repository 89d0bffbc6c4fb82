"""What the decode loop needs from a target, from a drafter and from a grammar.

In the shapes, `V` is the size of the target's vocabulary and `H` is its hidden size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import mlx.core as mx
import numpy as np

from mlx_spec.engine.cache import CacheSettings, PromptCache, TargetCache
from mlx_spec.engine.images import ImageRows
from mlx_spec.engine.ngrams.lookup import Lookup
from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.calibration import Calibration
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.kv_cache import Snapshot
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.mrope import MRope
from mlx_spec.kernels.sampling import SamplingParams

# Instead of layers, a drafter's `target_layer_ids` may be one of these.
NEWEST_STATE = -1  # It needs only the last committed position's final hidden state. So a prefill may skip layers.
LAST_STREAMS = -2  # Qwen4's residual streams after its last layer, side by side


class VerifyInput(NamedTuple):
    """One sequence's part of a pass of the target.

    Attributes:
        cache: The sequence's cache, which the same target made.
        tree: The nodes to run. In a prefill it is a chain of prompt tokens.
        scored: The number of nodes that need logits, counted from the last.
        target_layer_ids: The layers whose outputs the drafter reads.
        queued_token: `[1]`, the token of a tree with one node, if the device is still sampling it. The token in `tree`
            is then only a placeholder.
        image: If given, all nodes are an image's tokens. Only native models are given images.
        mrope: The positions of the sequence's tokens, if its images make them differ from their indices.
    """

    cache: TargetCache
    tree: Tree
    scored: int
    target_layer_ids: Sequence[int] = ()
    queued_token: mx.array | None = None
    image: ImageRows | None = None
    mrope: MRope | None = None

    @property
    def token_ids(self) -> mx.array:
        """The token of each node, `[nodes]`."""
        return mx.array(self.tree.tokens) if self.queued_token is None else self.queued_token


class VerifyOutput(NamedTuple):
    """One sequence's result of a pass. The hidden states are given only if the input names some layers.

    If it names `NEWEST_STATE` and scores no node, they may be left out too.

    Attributes:
        logits: `[scored, V]`. Evaluating this array runs the pass, even if it is empty.
        aux_hidden: `[nodes, len(target_layer_ids) * H]`, the outputs of those layers side by side.
        final_hidden: `[nodes, H]`, the hidden states after the final norm.
    """

    logits: mx.array
    aux_hidden: mx.array | None = None
    final_hidden: mx.array | None = None


class Target(Protocol):
    """The model whose text is produced."""

    backend: Backend

    @property
    def can_run_ahead(self) -> bool:
        """Whether `verify` takes a `queued_token`, and whether a cache can discard a pass by committing no node."""

    @property
    def prefills_faster_without_logits(self) -> bool:
        """Whether a pass that scores no node skips layers. A prompt's last token then gets a pass of its own."""

    def make_cache(self, settings: CacheSettings = ...) -> TargetCache:
        """Return an empty cache for one sequence. Its owner quantizes it, and cuts it down to its budget."""

    def make_prompt_cache(self, max_kv_size: int | None = None) -> PromptCache:
        """Return the empty caches that mlx-lm would use for this model."""

    def verify(self, inputs: Sequence[VerifyInput], /) -> list[VerifyOutput]:
        """Run one forward pass over the trees of all `inputs`. Nothing is kept until the caches commit."""


@runtime_checkable
class TreeTarget(Target, Protocol):
    """A target that can discard rejected nodes, and so can be drafted for. Drafters share its embedding and head."""

    embedding: EmbeddingTable
    head: EmbeddingTable
    vocab_size: int
    embedding_scale: float  # published drafters expect the rows of `embedding` to be multiplied by this

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...


class GrammarMatcher(Protocol):
    """The state of a grammar after some text. It is immutable: advancing returns another matcher."""

    @property
    def allows_all(self) -> bool:
        """Whether any token may come next."""

    def allows(self, token: int) -> bool:
        """Return whether `token` may come next."""

    def restrict(self, logits: mx.array) -> mx.array:
        """Return `logits [..., V]` with minus infinity for the tokens that may not come next."""

    def forced(self) -> int | None:
        """Return the next token if the grammar allows only one continuation, or else None."""

    def after(self, token: int) -> "GrammarMatcher | None":
        """Return the matcher after a draft token, or None if nothing can follow that token."""

    def take(self, token: int) -> "GrammarMatcher":
        """Return the matcher after a token of the reply itself. Raise `MlxSpecError` if the grammar has failed."""


class DraftRequest(NamedTuple):
    """Describes the tree that a drafter is asked for.

    Attributes:
        size: The greatest number of nodes, the root included.
        max_depth: The greatest depth of a node. The root has depth 0.
        position: The root's position in the sequence. The sampling noise depends on it.
        sampling: How the target will sample.
        draft_budget: The number of nodes that a trained drafter should spend time on, if that is less than `size`.
            The n-gram cache and the grammar cost no time, so they may fill the tree up to `size`.
        chain: Whether the tree must have no branches.
        matcher: The grammar's state after the root, if the reply follows a grammar.
        rng: If given, the chain is sampled with it, for rejection sampling.
        lookup: Adds the n-gram cache's candidates when the draft is read. By then it has been shown the root.
        least_probabilities: What the first draft node needs to be worth a row, then the second, and so on.
        calibration: Raises the probabilities of a source that is too modest, before they are compared with those.
        rescores: Whether a Weaver should rescore the candidates. It runs for a whole batch if any request asks for it.
        as_published: Whether to skip the shortcuts that save time, and find the drafter's very best tree.
    """

    size: int
    max_depth: int
    position: int = 0
    sampling: SamplingParams = SamplingParams()
    draft_budget: int | None = None
    chain: bool = False
    matcher: GrammarMatcher | None = None
    rng: np.random.Generator | None = None
    lookup: Lookup | None = None
    least_probabilities: Sequence[float] = ()
    calibration: Calibration | None = None
    rescores: bool = True
    as_published: bool = False

    @property
    def draft_size(self) -> int:
        """The number of nodes that a trained drafter is run for. At 1 it does not run."""
        return self.size if self.draft_budget is None else self.draft_budget

    def noise_keys(self, depths: int) -> mx.array:
        """Return the keys `[depths, 2]` of the target's sampling noise for the root's children, theirs, and so on."""
        first = self.position + 1
        return self.sampling.keys(range(first, first + depths))


class DraftState(Protocol):
    """A drafter's state for one sequence, such as its KV caches."""

    @property
    def nbytes(self) -> int: ...

    def fork(self, length: int) -> "DraftState":
        """Return an independent copy, which is rewound to `length` next. It need hold no later positions."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions. At least one more is committed before the next proposal."""

    def checkpoint(self, tokens: Sequence[int], protected: Sequence[int]) -> None:
        """Prepare for a later `rewind` to about the end of `tokens`, which are all that has been committed.

        Earlier checkpoints may make room for this one, except for those at the lengths `protected`.
        """

    def snapshot(self) -> Snapshot:
        """Return all that the state holds."""

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Fill this new state. At least one more position is committed before the next proposal."""

    def observe(self, aux_hidden: mx.array, final_hidden: mx.array) -> None:
        """Take the target's hidden states for newly committed positions. `VerifyOutput` gives their shapes.

        Row `i` is the state at the `i`th of those tokens, from which the token after it was sampled. The tokens
        themselves come only with a draft, so a drafter that needs both keeps the rows until then.

        This is called for each prefill chunk and each round, also when no draft was made. So many calls can come
        between two drafts. It is never called for a drafter without `target_layer_ids`.
        """


class DraftInput(NamedTuple):
    """One sequence's part of a draft.

    Attributes:
        state: The sequence's state, which the same drafter made.
        tokens: The prompt and the reply so far. The last is the root, the one token that has not been committed yet.
            If the request came with a `prompt_cache`, the drafter gets neither the tokens nor the hidden states of the
            text in it. `request.position` does count them.
        request: The tree that is wanted.
        cache: The target's cache, for a drafter that reads it.
        uncommitted_path: If the draft is queued before the last pass is committed, these are its accepted nodes.
    """

    state: DraftState
    tokens: Sequence[int]
    request: DraftRequest
    cache: TargetCache | None = None
    uncommitted_path: Sequence[int] = ()


class PendingDraft(NamedTuple):
    """A draft whose work has been queued on the device.

    Attributes:
        arrays: The results of that work. The loop waits for those of all sequences at once.
        read: Builds the tree on the host, once `arrays` have been evaluated. It is called at most once.
        read_trial: If a Weaver has run, this builds the drafter's own trees of a given size, with and without it.
    """

    arrays: Sequence[mx.array]
    read: Callable[[], Tree]
    read_trial: Callable[[int], tuple[Tree, Tree]] | None = None

    def wait(self) -> Tree:
        """Wait for this draft alone, and return its tree."""
        mx.eval(self.arrays)
        return self.read()


class Drafter(Protocol):
    """Proposes tokens. A drafter holds weights only, so all sequences share it."""

    @property
    def target_layer_ids(self) -> Sequence[int]:
        """The target's layers whose outputs the drafter reads, in the order in which they are concatenated.

        They count from 0. The output of layer `i` is the residual stream after it, without a norm. Transformers calls
        that `hidden_states[i + 1]`.
        """

    def start(self, max_kv_size: int | None = None) -> DraftState:
        """Return the state for a new sequence. `max_kv_size` limits the positions in caches that would else grow."""

    def submit(self, inputs: Sequence[DraftInput], /) -> list[PendingDraft]:
        """Queue one pass that drafts for all `inputs`, and return without waiting for it.

        A draft may never be read. So it must leave each state fit to be rewound, or to draft again.
        """
