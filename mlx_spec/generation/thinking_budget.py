"""Ends a reply's reasoning when it has had a number of tokens.

The budget is a `GrammarMatcher`, whose state depends only on the tokens before it. So it acts at the same place in a
draft tree as in plain decoding.
"""

from dataclasses import dataclass, replace

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.engine.protocols import GrammarMatcher
from mlx_spec.formats.harmony import CHANNEL, MESSAGE, HarmonyFormat
from mlx_spec.formats.reply_format import Opening
from mlx_spec.options import ResolvedOptions
from mlx_spec.prompting.reply_plan import ReplyPlan
from mlx_spec.text.detokenizer import token_bytes


@dataclass(frozen=True)
class ThinkingBudget:
    """Allows what `grammar` allows, until the budget is spent. Then it allows only the tag that ends the reasoning.

    Attributes:
        starts: The texts that begin a thought, as long as the answer has not begun.
        end: The text that ends one.
        end_tokens: The tokens of that text.
        grammar: The state of the reply's own grammar, if it has one.
        remaining: How many more tokens the reasoning may have. It falls below 0 while the tag is being written.
        is_thinking: Whether the reply is within a thought.
        text: The end of that thought, or else the text since the last one. It is None once the answer has begun.
    """

    tokenizer: TokenizerWrapper
    starts: tuple[bytes, ...]
    end: bytes
    end_tokens: list[int]
    grammar: GrammarMatcher | None
    remaining: int
    is_thinking: bool
    text: bytes | None = b""

    @property
    def _due_token(self) -> int | None:
        is_due = self.is_thinking and 0 <= -self.remaining < len(self.end_tokens)
        return self.end_tokens[-self.remaining] if is_due else None

    @property
    def allows_all(self) -> bool:
        return self._due_token is None and (self.grammar is None or self.grammar.allows_all)

    def allows(self, token: int) -> bool:
        if self._due_token is not None:
            return token == self._due_token
        return self.grammar is None or self.grammar.allows(token)

    def restrict(self, logits: mx.array) -> mx.array:
        if self._due_token is not None:
            return mx.where(mx.arange(logits.shape[-1]) == self._due_token, mx.zeros_like(logits), -mx.inf)
        return logits if self.grammar is None else self.grammar.restrict(logits)

    def forced(self) -> int | None:
        return self._due_token if self._due_token is not None or self.grammar is None else self.grammar.forced()

    def after(self, token: int) -> GrammarMatcher | None:
        if self.grammar is None:
            return self._successor(token, None)
        grammar = self.grammar.after(token)
        return None if grammar is None else self._successor(token, grammar)

    def take(self, token: int) -> GrammarMatcher:
        return self._successor(token, None if self.grammar is None else self.grammar.take(token))

    def _successor(self, token: int, grammar: GrammarMatcher | None) -> GrammarMatcher:
        if self.text is None:
            return self if grammar is None else grammar
        text = self.text + token_bytes(self.tokenizer, token)
        if self.is_thinking and self.end in text:
            return replace(self, grammar=grammar, remaining=max(0, self.remaining), is_thinking=False, text=b"")
        if self.is_thinking:
            return replace(self, grammar=grammar, remaining=self.remaining - 1, text=text[-len(self.end) :])
        text = text.lstrip()
        if text.startswith(self.starts):
            return replace(self, grammar=grammar, is_thinking=True, text=b"")
        may_start = any(start.startswith(text) for start in self.starts)
        return replace(self, grammar=grammar, text=text if may_start else None)


def with_thinking_budget(plan: ReplyPlan, options: ResolvedOptions) -> GrammarMatcher | None:
    """Return the matcher at the start of a reply. That is the plan's own if there is no reasoning to limit."""
    starts = [plan.reply_format.think_start or ""]
    end = plan.reply_format.think_end
    if isinstance(plan.reply_format, HarmonyFormat):
        content_types = ("", " json", "<|constrain|>json", " <|constrain|>json")
        headers = [f"{CHANNEL}analysis{content_type}{MESSAGE}" for content_type in content_types]
        starts = [*headers, *(f"<|start|>assistant{header}" for header in headers)]
        end = "<|end|>"
    if options.thinking_budget is None or end is None or plan.rules.opening is Opening.IN_ANSWER:
        return plan.matcher
    return ThinkingBudget(
        options.tokenizer,
        starts=tuple(map(str.encode, starts)),
        end=end.encode(),
        end_tokens=options.tokenizer.encode(end, add_special_tokens=False),
        grammar=plan.matcher,
        remaining=options.thinking_budget,
        is_thinking=plan.rules.opening is Opening.IN_REASONING,
    )
