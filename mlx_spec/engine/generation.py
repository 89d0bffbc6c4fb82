"""The state of one reply, and its part in each step of a round."""

from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.context import Context
from mlx_spec.engine.protocols import Request, Verified, Wanted
from mlx_spec.engine.settings import Settings
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend


class Pick(NamedTuple):
    token: int
    from_draft: bool
    logits: mx.array  # [rows, V], after the caller's processors
    row: int


@dataclass
class _Round:
    tree: Tree
    verified: Verified
    unscored: int  # leading nodes without logits: the prompt's
    picks: mx.array  # at each scored node, unless the caller's functions pick
    node: int | None  # where the next token is picked
    path: list[int] = field(default_factory=list)  # what to commit: no node whose pick was not taken


class Generation:
    def __init__(self, context: Context, prompt: list[int], settings: Settings, backend: Backend) -> None:
        self.context, self.settings, self._backend = context, settings, backend
        self.tokens = list(prompt)  # and then the reply
        self.prompt_length = len(prompt)
        self.passes = 0  # of the target, after the prefill
        self.finish_reason: str | None = None
        self._round: _Round | None = None
        self._earlier = context.cache.length - len(context.tokens)  # positions before `tokens`
        self._picks_ahead = settings.sampler is None and not settings.logits_processors

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def draft(self) -> Request:
        """The next chunk of the prompt, or else a tree on the newest token."""
        context, settings = self.context, self.settings
        if not self.generated:
            first = len(context.tokens)
            chunk = self.tokens[first : first + settings.prefill_step_size]
            return context.request(Tree.chain(chunk), scored=int(first + len(chunk) == self.prompt_length))
        self.passes += 1
        max_depth = settings.tree_size - 1
        if settings.max_tokens > 0:
            max_depth = min(max_depth, settings.max_tokens - self.generated - 1)
        if context.draft is None or max_depth == 0:
            return context.request(Tree.chain(self.tokens[-1:]), scored=1)
        wanted = Wanted(settings.tree_size, max_depth, context.cache.length, settings.sampling)
        tree = context.draft.propose(self.tokens, wanted)
        return context.request(tree, scored=len(tree))

    def receive(self, request: Request, verified: Verified) -> mx.array:
        """Take the result of the pass. Returns what has to be evaluated before `accept`."""
        tree, picks = request.tree, verified.logits
        unscored = len(tree) - request.scored
        if request.scored and self._picks_ahead:
            first = self.context.cache.length + 1
            picks = self._sample(picks, [first + depth for depth in tree.depths[unscored:]])
        self._round = _Round(tree, verified, unscored, picks, unscored if request.scored else None)
        self._round.path += range(unscored)
        return picks

    def accept(self) -> Pick | None:
        """The target's next token along the tree, or None once the path has left it."""
        current = self._round
        if current is None or current.node is None or self.finish_reason:
            return None
        logits, row = current.verified.logits, current.node - current.unscored
        if self._picks_ahead:
            token = memoryview(current.picks)[row]  # type: ignore[arg-type]
        else:
            token, logits = self._pick_with_callers_functions(logits[row : row + 1])
            row = 0
        current.path.append(current.node)
        current.node = current.tree.child(current.node, token)
        self.tokens.append(token)
        if token in self.settings.eos_ids:
            self.finish_reason = "stop"
        elif self.generated == self.settings.max_tokens:
            self.finish_reason = "length"
        return Pick(token, current.node is not None, logits, row)

    def commit(self) -> None:
        """Keep what was accepted in the last round."""
        current, self._round = self._round, None
        if current is not None and current.path:
            self.context.commit(current.tree, current.verified, current.path)

    def _sample(self, logits: mx.array, positions: list[int]) -> mx.array:
        sampling = self.settings.sampling
        if sampling.temperature == 0:
            return self._backend.argmax(logits)
        return self._backend.sample(logits, sampling, sampling.keys(positions))

    def _pick_with_callers_functions(self, logits: mx.array) -> tuple[int, mx.array]:
        for processor in self.settings.logits_processors:
            logits = processor(mx.array(self.tokens), logits)
        if self.settings.sampler is None:
            token = self._sample(logits, [self._earlier + len(self.tokens)])
        else:
            token = self.settings.sampler(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        mx.eval(token, logits)
        return int(token.item()), logits  # type: ignore[arg-type]
