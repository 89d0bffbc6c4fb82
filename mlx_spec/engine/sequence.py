"""The state of one reply, and its part in each step of a round."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.protocols import DraftRequest, GrammarMatcher, VerifyInput, VerifyOutput
from mlx_spec.engine.sampler import Sampler
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import TARGET, Tree
from mlx_spec.engine.tree_size.policy import LARGEST_TREE, TreeSizePolicy
from mlx_spec.kernels.backend import Backend


class SampledToken(NamedTuple):
    token: int
    logits: mx.array  # [rows, V], after the caller's processors
    row: int
    guide: GrammarMatcher | None  # whose mask the logits still lack
    tree: Tree  # that was verified
    node: int | None  # of it, that holds the token

    @property
    def source(self) -> str:
        return TARGET if self.node is None else self.tree.origin(self.node).source


@dataclass
class _Round:
    tree: Tree
    verified: VerifyOutput
    unscored: int  # leading nodes without logits: the prompt's
    picks: mx.array  # at each scored node, if they are picked ahead
    node: int | None  # where the next token is picked
    path: list[int] = field(default_factory=list)  # what to commit: no node whose pick was not taken


class Generation:
    def __init__(
        self,
        context: SequenceState,
        prompt: list[int],
        settings: SequenceSettings,
        backend: Backend,
        policy: TreeSizePolicy | None = None,
    ) -> None:
        """With a `policy`, that chooses the size of each tree."""
        self.context, self.settings, self.policy = context, settings, policy
        self.tokens = list(prompt)  # and then the reply
        self.prompt_length = len(prompt)
        self.passes = 0  # of the target, after the prefill
        self.draft_seconds = self.verify_seconds = 0.0  # in those rounds
        self.finish_reason: str | None = None
        self.error: Exception | None = None  # that ended it
        self.chunk_size = settings.prefill_step_size
        self._picker = Sampler(settings, backend)
        self._round: _Round | None = None
        self._earlier = context.cache.length - len(context.tokens)  # positions before `tokens`

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - whoever owns the generation raises it
            self.error, self.finish_reason = error, "error"

    def propose(self) -> Tree:
        """The next chunk of the prompt, or else a tree on the newest token."""
        context, settings, quantization = self.context, self.settings, self.settings.quantization
        waits = quantization is not None and context.cache.length < max(quantization.start, 1)
        if quantization is not None and not waits:
            context.cache.quantize(quantization.group_size, quantization.bits)
        if not self.generated:
            first = len(context.tokens)
            # As in mlx-lm, a cache that is due to be quantised is so before the prompt's last token.
            stops = [*settings.marks, *([self.prompt_length - 1] if waits else []), self.prompt_length]
            end = min(first + self.chunk_size, *(stop for stop in stops if stop > first))
            return Tree.chain(self.tokens[first:end])
        self.passes += 1
        size = settings.tree_size if self.policy is None else LARGEST_TREE
        max_depth = size - 1
        if settings.max_tokens > 0:
            max_depth = min(max_depth, settings.max_tokens - self.generated - 1)
        if quantization is not None and waits:
            max_depth = min(max_depth, quantization.start - context.cache.length - 1)
        if context.draft is None or max_depth == 0:
            if self.policy is not None:
                self.policy.effort = 1
            return Tree.chain(self.tokens[-1:])
        wanted = DraftRequest(
            size,
            max_depth,
            context.cache.length,
            settings.sampling,
            effort=None if self.policy is None else self.policy.choose_effort(),
            chain=settings.rejection or not context.cache.may_branch(size),
            guide=self._picker.guide if self._picker.dice is None else None,
            dice=self._picker.dice,
        )
        return context.draft.propose(self.tokens, wanted)

    def request(self, tree: Tree) -> VerifyInput:
        ends_prompt = len(self.context.tokens) + len(tree) == self.prompt_length
        return self.context.request(tree, scored=len(tree) if self.generated else int(ends_prompt))

    def receive(self, request: VerifyInput, verified: VerifyOutput) -> mx.array:
        """Take the result of the pass. Returns what has to be evaluated before `accept`."""
        tree, picks = request.tree, verified.logits
        unscored = len(tree) - request.scored
        if request.scored and self._picker.picks_ahead:
            first = self.context.cache.length + 1
            picks = self._picker.sample(picks, [first + depth for depth in tree.depths[unscored:]])
        self._round = _Round(tree, verified, unscored, picks, unscored if request.scored else None)
        self._round.path += range(unscored)
        return picks

    def accept(self) -> SampledToken | None:
        """The target's next token along the tree, or None once the path has left it."""
        current, picker = self._round, self._picker
        if current is None or current.node is None or self.finish_reason:
            return None
        tree, logits, row, guide = current.tree, current.verified.logits, current.node - current.unscored, picker.guide
        token = memoryview(current.picks)[row] if picker.picks_ahead else None  # type: ignore[arg-type]
        if token is None or not picker.stands(token):
            proposal = next(((tree.tokens[node], tree.origin(node)) for node in tree.children(current.node)), None)
            token, logits = picker.pick(logits[row : row + 1], self.tokens, self._earlier + len(self.tokens), proposal)
            row, guide = 0, None
        if picker.guide is not None and token not in self.settings.eos_ids:
            picker.guide = picker.guide.take(token)
        current.path.append(current.node)
        current.node = tree.child(current.node, token)
        self.tokens.append(token)
        if self.policy is not None:
            self.policy.calibration.learn(token)
        if token in self.settings.eos_ids:
            self.finish_reason = "stop"
        elif self.generated == self.settings.max_tokens:
            self.finish_reason = "length"
        return SampledToken(token, logits, row, guide, tree, current.node)

    def commit(self) -> None:
        """Keep what was accepted in the last round."""
        current, self._round = self._round, None
        if current is None:
            return
        self.context.commit(current.tree, current.verified, current.path)
        if len(self.context.tokens) in self.settings.marks:
            self.context.checkpoint()
