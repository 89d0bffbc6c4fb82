"""A sequence that is being generated, and its part in each step of a round."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.protocols import DraftInput, DraftRequest, GrammarMatcher, VerifyInput, VerifyOutput
from mlx_spec.engine.sampler import Sampler
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import TARGET, Origin, Tree
from mlx_spec.engine.tree_size.policy import LARGEST_TREE, TreeSizePolicy
from mlx_spec.kernels.backend import Backend


class SampledToken(NamedTuple):
    """A token of the reply, and what it was sampled from.

    Attributes:
        token: The token id.
        logits: `[rows, V]`, after any logits processors. Its row is sliced out only if somebody asks for it.
        row: The row of `logits` that gave the token.
        matcher: The grammar whose mask has still to be applied to that row, if any.
        tree: The tree that was verified.
        node: The node of that tree that holds the token, or None if the token was not in the draft.
    """

    token: int
    logits: mx.array
    row: int
    matcher: GrammarMatcher | None
    tree: Tree
    node: int | None

    @property
    def source(self) -> str:
        return TARGET if self.node is None else self.tree.origin(self.node).source


@dataclass
class _VerifiedTree:
    """The result of a pass, while its tokens are being accepted.

    Attributes:
        unscored: The number of leading nodes that have no logits. They are prompt tokens.
        sampled: The token that was sampled ahead at each scored node, if the sampler does that.
        node: The node at which the next token is sampled, or None when the accepted path has left the tree.
        path: The nodes to commit. A node joins it when the token that was sampled at it is given out.
    """

    tree: Tree
    output: VerifyOutput
    unscored: int
    sampled: mx.array | None
    node: int | None
    path: list[int]


class Sequence:
    """One prompt and its reply.

    In each round, the loop calls `propose`, `verify_input`, `sample_tree`, `accept` and `commit`, in that order.

    Attributes:
        tokens: The prompt, and then the reply so far.
        passes: The number of the target's passes after the prefill.
        draft_seconds: The time that drafting took in those rounds.
        verify_seconds: The time that those passes took.
        finish_reason: "stop", "length" or "error" once the sequence has ended.
        error: The exception that ended it, if any.
        chunk_size: The greatest number of prompt tokens in the next round. The scheduler sets it.
    """

    def __init__(
        self,
        state: SequenceState,
        prompt: list[int],
        settings: SequenceSettings,
        backend: Backend,
        policy: TreeSizePolicy | None = None,
    ) -> None:
        """`state` may already hold a prefix of `prompt`. A `policy` chooses tree sizes in place of the settings."""
        self.state = state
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
        self._sampler = Sampler(settings, backend)
        self._verified: _VerifiedTree | None = None
        self._first_position = state.cache.length - len(state.tokens)  # above 0 after a caller's `prompt_cache`

    @property
    def generated(self) -> int:
        """The number of tokens in the reply."""
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        """Whether the prefill is over. Its last pass gives the reply's first token."""
        return self.generated > 0

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """Make an exception end this sequence alone, so that the others in its batch go on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the owner of the request raises it
            self.error = error
            self.finish_reason = "error"

    def propose(self) -> Tree:
        """Return the nodes for the next pass: a chunk of the prompt, or else a draft tree on the newest token."""
        quantization = self.settings.quantization
        if quantization is not None and self._positions_until_quantized() is None:
            self.state.cache.quantize(quantization.group_size, quantization.bits)
        if not self.is_decoding:
            return self._next_prompt_chunk()
        self.passes += 1
        return self._draft()

    def _positions_until_quantized(self) -> int | None:
        """Return how many more positions the cache takes before it is quantized, or None if that is not to come."""
        quantization = self.settings.quantization
        length = self.state.cache.length
        if quantization is None or length >= max(quantization.start, 1):
            return None
        return quantization.start - length

    def _next_prompt_chunk(self) -> Tree:
        start = len(self.state.tokens)
        boundaries = [*self.settings.checkpoint_lengths, self.prompt_length]
        if self._positions_until_quantized() is not None:
            # As in mlx-lm, a cache that is long enough is quantized before the prompt's last token runs.
            boundaries.append(self.prompt_length - 1)
        next_boundary = min(boundary for boundary in boundaries if boundary > start)
        end = min(start + self.chunk_size, next_boundary)
        return Tree.chain(self.tokens[start:end])

    def _draft(self) -> Tree:
        state = self.state
        settings = self.settings
        size = settings.tree_size if self.policy is None else LARGEST_TREE
        max_depth = self._max_depth(size)
        if state.draft_state is None or max_depth == 0:
            if self.policy is not None:
                self.policy.draft_budget = 1
            return Tree.chain(self.tokens[-1:])
        rng = self._sampler.rng
        request = DraftRequest(
            size,
            max_depth,
            position=state.cache.length,
            sampling=settings.sampling,
            draft_budget=None if self.policy is None else self.policy.choose_draft_budget(),
            chain=settings.chains_only or not state.cache.may_branch(size),
            matcher=self._sampler.matcher if rng is None else None,  # A sampled chain must stay as it was drawn.
            rng=rng,
        )
        assert state.drafter is not None
        (pending,) = state.drafter.submit([DraftInput(state.draft_state, self.tokens, request)])
        return pending.wait()

    def _max_depth(self, size: int) -> int:
        """Return the depth beyond which a node would pass `max_tokens`, or the point where the cache is quantized."""
        max_depth = size - 1
        if self.settings.max_tokens > 0:
            max_depth = min(max_depth, self.settings.max_tokens - self.generated - 1)
        positions = self._positions_until_quantized()
        if positions is not None:
            max_depth = min(max_depth, positions - 1)
        return max_depth

    def verify_input(self, tree: Tree) -> VerifyInput:
        """Return this sequence's input to the pass. Of a prompt, only the last token needs logits."""
        if self.is_decoding:
            scored = len(tree)
        elif len(self.state.tokens) + len(tree) == self.prompt_length:
            scored = 1
        else:
            scored = 0
        return self.state.verify_input(tree, scored)

    def sample_tree(self, verify_input: VerifyInput, output: VerifyOutput) -> mx.array:
        """Keep the output of the pass, queue a sample at each scored node, and return the array to evaluate."""
        tree = verify_input.tree
        unscored = len(tree) - verify_input.scored
        sampled = None
        if verify_input.scored and self._sampler.samples_ahead:
            first_position = self.state.cache.length + 1
            positions = [first_position + depth for depth in tree.depths[unscored:]]
            sampled = self._sampler.sample(output.logits, positions)
        first_node = unscored if verify_input.scored else None
        self._verified = _VerifiedTree(tree, output, unscored, sampled, first_node, path=list(range(unscored)))
        return output.logits if sampled is None else sampled

    def accept(self) -> SampledToken | None:
        """Return the target's next token along the tree, or None when the accepted path has left the tree."""
        verified = self._verified
        if verified is None or verified.node is None or self.finish_reason:
            return None
        sampled = self._sample_at(verified, verified.node)
        token = sampled.token
        is_eos = token in self.settings.eos_ids
        if self._sampler.matcher is not None and not is_eos:
            self._sampler.matcher = self._sampler.matcher.take(token)
        verified.path.append(verified.node)
        verified.node = sampled.node
        self.tokens.append(token)
        if self.policy is not None:
            self.policy.calibration.observe(token)
        if is_eos:
            self.finish_reason = "stop"
        elif self.generated == self.settings.max_tokens:
            self.finish_reason = "length"
        return sampled

    def _sample_at(self, verified: _VerifiedTree, node: int) -> SampledToken:
        tree = verified.tree
        logits = verified.output.logits
        row = node - verified.unscored
        if verified.sampled is not None:
            token = memoryview(verified.sampled)[row]  # type: ignore[arg-type]  # far quicker than indexing in MLX
            if self._sampler.may_keep(token):
                return SampledToken(token, logits, row, self._sampler.matcher, tree, tree.child(node, token))
        position = self._first_position + len(self.tokens)
        token, logits = self._sampler.sample_node(logits[row : row + 1], self.tokens, position, _proposal(tree, node))
        return SampledToken(token, logits, row=0, matcher=None, tree=tree, node=tree.child(node, token))

    def commit(self) -> None:
        """Keep the path that was accepted in this round, and discard the other nodes."""
        verified = self._verified
        self._verified = None
        if verified is None:
            return
        self.state.commit(verified.tree, verified.output, verified.path)
        if len(self.state.tokens) in self.settings.checkpoint_lengths:
            self.state.checkpoint()


def _proposal(tree: Tree, node: int) -> tuple[int, Origin] | None:
    """Return the token and the origin of the first child of `node`, if it has one."""
    children = tree.children(node)
    if not children:
        return None
    return tree.tokens[children[0]], tree.origin(children[0])
