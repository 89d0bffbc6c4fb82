"""A sequence that is being generated, and its part in each step of a round."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.acceptance import SampledToken, VerifiedTree
from mlx_spec.engine.images import ImageRows, PromptImage
from mlx_spec.engine.ngrams.lookup import Lookup
from mlx_spec.engine.protocols import DraftInput, DraftRequest, PendingDraft, VerifyInput, VerifyOutput
from mlx_spec.engine.sampler import Sampler
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.timing import WorkTimer
from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.policy import LARGEST_TREE, TreeSizePolicy
from mlx_spec.kernels.backend import Backend

PLACEHOLDER_TREE = Tree.chain([0])  # stands for a token that the device is still sampling


class Phase(Enum):
    """What has become of a sequence's latest pass. docs/how-it-works.md draws the steps between these.

    Only a device that works while Python does gets to the last three.
    """

    COMMITTED = auto()  # Nothing is left of it. The next draft or the next pass may be queued already.
    VERIFIED = auto()  # Its tokens can be taken.
    DRAFTED_AHEAD = auto()  # So they can, and the drafter has been shown all of them.
    RAN_AHEAD = auto()  # Its one token can be taken. Its root is committed, and the next pass is queued on that token.
    TOKEN_HELD = auto()  # That round was closed before the token was taken, so the next round gives it out.


class QueuedDraft(NamedTuple):
    """A sequence's part of a draft that has not been read. `nodes` is the number that the drafter was run for."""

    pending: PendingDraft
    nodes: int
    timer: WorkTimer


class QueuedPass(NamedTuple):
    """A sequence's part of a pass at whose nodes no sample has been queued."""

    verify_input: VerifyInput
    output: VerifyOutput
    timer: WorkTimer


class Sequence:
    """One prompt and its reply.

    In each round, the loop calls `draft_input`, `verify_input`, `sample_tree`, `accept` and `commit`, in that order.
    On a GPU it also starts on the next round before it calls `accept`, with `look_ahead` or `next_verify_input`.

    Attributes:
        tokens: The prompt, and then the reply so far.
        passes: The number of the target's passes after the prefill.
        draft_seconds: The time that drafting took in those rounds.
        verify_seconds: The time that those passes took.
        finish_reason: "stop", "length" or "error" once the sequence has ended.
        error: The exception that ended it, if any.
        chunk_size: The greatest number of prompt tokens in the next round. The scheduler sets it.
        phase: What has become of the latest pass.
        queued_draft: The draft for the next pass, between being queued and being read.
        queued_pass: The next pass, between being queued and `sample_tree`.
        lookup: The sequence's use of the n-gram cache, if it has one.
    """

    def __init__(
        self,
        state: SequenceState,
        prompt: list[int],
        settings: SequenceSettings,
        backend: Backend,
        policy: TreeSizePolicy | None = None,
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        """`state` may already hold a prefix of `prompt`. A `policy` chooses tree sizes in place of the settings."""
        self.state = state
        state.images = [image.span for image in images]
        self.settings = settings
        self.policy = policy
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.passes = 0
        self.draft_seconds = 0.0
        self.verify_seconds = 0.0
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.chunk_size = settings.prefill_step_size
        self.phase = Phase.COMMITTED
        self.queued_draft: QueuedDraft | None = None
        self.queued_pass: QueuedPass | None = None
        self.lookup: Lookup | None = None
        if settings.ngrams is not None:
            self.lookup = Lookup(settings.ngrams, settings.known_text, settings.sampling)
        self._images = images
        self._sampler = Sampler(settings, backend)
        self._verified: VerifiedTree | None = None  # the result of the latest pass, until that is committed
        self._path_ahead: list[int] = []  # the nodes that `look_ahead` last expected to be committed
        self._first_position = state.cache.length - len(state.tokens)  # above 0 after a caller's `prompt_cache`

    @property
    def generated(self) -> int:
        """The number of tokens in the reply."""
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        """Whether the prefill is over. Its last pass gives the reply's first token."""
        return self.generated > 0

    @property
    def has_pass(self) -> bool:
        """Whether the pass that gives the next token has been queued already."""
        return self.queued_pass is not None or self.phase is Phase.TOKEN_HELD

    @property
    def _next_position(self) -> int:
        """The position that the next token will have."""
        return self._first_position + len(self.tokens)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """Make an exception end this sequence alone, so that the others in its batch go on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the owner of the request raises it
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    # The draft step.

    def next_prompt_chunk(self) -> Tree:
        """Return the prompt's next tokens. An image's tokens are never in one chunk with text."""
        start = len(self.state.tokens)
        if (image := self._next_image()) is not None:
            return Tree.chain(self.tokens[start : image.span.pass_end(start)])
        image_starts = [span.start for span in self.state.images]
        boundaries = [*self.settings.checkpoint_lengths, *image_starts, self.prompt_length]
        if self.state.prefills_last_token_alone:
            boundaries.append(self.prompt_length - 1)
        next_boundary = min(boundary for boundary in boundaries if boundary > start)
        end = min(start + self.state.rows_that_fit(self.chunk_size), next_boundary)
        return Tree.chain(self.tokens[start:end])

    def _next_image(self) -> PromptImage | None:
        """Return the image to which the next token of the prompt belongs, if any."""
        index = len(self.state.tokens)
        return next((image for image in self._images if image.span.start <= index < image.span.end), None)

    def draft_input(self, tokens: list[int], batch_size: int) -> DraftInput | None:
        """Return what to ask the drafter for, or None if the next pass has only the root.

        Args:
            tokens: The text to draft from: `self.tokens`, or the result of `look_ahead`.
            batch_size: The number of sequences that are expected to share the drafter's pass.
        """
        state = self.state
        settings = self.settings
        size = settings.tree_size if self.policy is None else LARGEST_TREE
        position = self._first_position + len(tokens) - 1
        max_depth = self._max_depth(size, len(tokens) - self.prompt_length, position)
        if state.draft_state is None or max_depth == 0:
            if self.policy is not None:
                self.policy.draft_budget = 1
            return None
        draft_budget = None
        if self.policy is not None:
            # If the pass is queued already, the draft only shows whether the n-gram cache has begun to pay.
            draft_budget = self.policy.choose_draft_budget(batch_size, may_draft=self.queued_pass is None)
            if not self.policy.needs_tree:
                return None
        uncommitted = position - state.cache.length
        rng = self._sampler.rng
        request = DraftRequest(
            size,
            max_depth,
            position,
            sampling=settings.sampling,
            draft_budget=draft_budget,
            chain=settings.chains_only or not state.cache.may_branch(uncommitted + size),
            matcher=self._sampler.matcher if rng is None else None,  # A sampled chain must stay as it was drawn.
            rng=rng,
            lookup=self.lookup,
            least_probabilities=() if self.policy is None else self.policy.least_probabilities,
            calibration=None if self.policy is None else self.policy.calibration,
            rescores=self.policy is None or self.policy.rescores,
        )
        uncommitted_path = self._path_ahead if self.phase is Phase.DRAFTED_AHEAD else []
        return DraftInput(state.draft_state, tokens, request, state.cache, uncommitted_path)

    def _max_depth(self, size: int, generated: int, position: int) -> int:
        """Return the depth beyond which a node would pass `max_tokens`, or a length at which the cache changes."""
        max_depth = size - 1
        if self.settings.max_tokens > 0:
            max_depth = min(max_depth, self.settings.max_tokens - generated - 1)
        return self.settings.cache.positions_that_fit(position, max_depth + 1) - 1

    # The verify step.

    def verify_input(self, tree: Tree, queued_token: mx.array | None = None) -> VerifyInput:
        """Return this sequence's input to a pass. Of a prompt, only the last token needs logits."""
        if self.is_decoding:
            return self.state.verify_input(tree, len(tree), queued_token)
        start = len(self.state.tokens)
        rows = None
        if (image := self._next_image()) is not None:
            first = start - image.span.start
            rows = ImageRows(image.embed()[first : first + len(tree)], image.span.is_bidirectional)
        return self.state.verify_input(tree, scored=int(start + len(tree) == self.prompt_length), image=rows)

    def sample_tree(self, runs_ahead: bool) -> list[mx.array]:
        """Queue the samples of the queued pass, and return the arrays to evaluate.

        Args:
            runs_ahead: Whether `next_verify_input` will be called in this round.
        """
        if self.phase is Phase.TOKEN_HELD:
            assert self._verified is not None
            return self._verified.outputs
        assert self.queued_pass is not None
        verify_input, output, _ = self.queued_pass
        self.queued_pass = None
        tree = verify_input.tree if verify_input.queued_token is None else Tree.chain(self.tokens[-1:])
        self._verified = VerifiedTree(
            tree, output, verify_input.scored, self._sampler, self.settings, is_prefill=not self.is_decoding
        )
        self.phase = Phase.VERIFIED
        if self.is_decoding:
            self.passes += 1
        # Learning takes time for each token, which a saturated batch would not get back.
        is_learned = self.lookup is not None and (len(tree) > 1 or self.policy is None or not self.policy.is_saturated)
        with self.ending_on_error():
            self._verified.queue_samples(self.tokens, self._next_position, runs_ahead, is_learned)
        return self._verified.outputs

    # These methods start on the next round early.

    @property
    def may_run_ahead(self) -> bool:
        """Whether the round after this one will be plain decoding, if this one is."""
        is_last_token = self.generated + 1 == self.settings.max_tokens
        if not self.is_decoding or is_last_token or self.phase is Phase.TOKEN_HELD or self._sampler.rng is not None:
            return False
        if self.policy is not None:
            return not self.policy.will_draft()
        return self.settings.tree_size == 1 or self.state.draft_state is None

    def next_verify_input(self) -> VerifyInput:
        """Commit the root, which is the only node, and return the input of a pass over the token that it will give."""
        assert self._verified is not None
        self.state.commit_to_cache(self._verified.tree, [0])
        self.phase = Phase.RAN_AHEAD
        return self.verify_input(PLACEHOLDER_TREE, queued_token=self._verified.result)

    def look_ahead(self) -> list[int] | None:
        """Show the drafter all that this round will accept, and return the text with the new tokens.

        The result is None if no draft can start yet, or if none will be needed.
        """
        verified = self._verified
        will_draft = self.state.draft_state is not None and self.settings.tree_size > 1
        if (
            self.phase is not Phase.VERIFIED
            or not will_draft
            or not self.is_decoding
            or not self._sampler.samples_ahead
        ):
            return None
        assert verified is not None
        tokens, path = verified.sample_all(self.tokens, self._next_position)
        if tokens[-1] in self.settings.eos_ids or self.generated + len(tokens) == self.settings.max_tokens:
            return None
        self.state.show_drafter(verified.output, path)
        self._path_ahead = list(path)
        self.phase = Phase.DRAFTED_AHEAD
        return self.tokens + tokens

    # The accept and commit steps.

    def accept(self) -> SampledToken | None:
        """Return the target's next token along the tree, or None when the accepted path has left the tree."""
        if self._verified is None or self.finish_reason:
            return None
        sampled = self._verified.take(self.tokens, self._next_position)
        if sampled is None:
            return None
        if self.lookup is not None and (likeliest := self._verified.likeliest_at_last_token()):
            self.lookup.learn(sampled.token, self._next_position, *likeliest)
        elif self.lookup is not None:
            self.lookup.skip(sampled.token)
        self.tokens.append(sampled.token)
        if self.policy is not None:
            self.policy.calibration.observe(sampled.token)
        if sampled.token in self.settings.eos_ids:
            self.finish_reason = "stop"
        elif self.generated == self.settings.max_tokens:
            self.finish_reason = "length"
        return sampled

    def commit(self) -> None:
        """Keep the path whose tokens were taken in this round, and discard the other nodes."""
        verified = self._verified
        if verified is None:
            return
        state = self.state
        if self.phase is Phase.RAN_AHEAD:
            state.show_drafter(verified.output, [0])
        elif self.phase is Phase.DRAFTED_AHEAD and not verified.has_waiting_tokens:
            state.commit_to_cache(verified.tree, verified.path)
        elif self.phase is not Phase.TOKEN_HELD:
            verified.forget_waiting_tokens()
            if self.phase is Phase.DRAFTED_AHEAD:  # The drafter has seen tokens that were not taken.
                state.rewind_drafter()
                self.queued_draft = None
            state.commit(verified.tree, verified.output, verified.path)
        if self.lookup is not None and verified.has_draft_nodes and self.error is None:
            self.lookup.learn_rejected(verified.tree, verified.path, verified.likeliest)
        if self.queued_pass is not None and not verified.path:
            self.phase = Phase.TOKEN_HELD
        else:
            self.phase = Phase.COMMITTED
            self._verified = None
        self._keep_checkpoints()

    def _keep_checkpoints(self) -> None:
        """Let later requests return to the present length, if they are likely to."""
        state = self.state
        lengths = self.settings.checkpoint_lengths
        is_wanted = len(state.tokens) in lengths
        if is_wanted:
            state.checkpoint(protected=lengths)
        # A drafter may need one even if the target does not. At the end of the prompt, it costs no extra pass.
        ends_prompt = self.settings.keeps_state and len(state.tokens) == self.prompt_length
        if state.draft_state is not None and (is_wanted or ends_prompt):
            state.draft_state.checkpoint(state.tokens, protected=lengths)
