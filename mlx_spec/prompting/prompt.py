"""`prepare` turns what a caller gave into a `Prompt`. Every request's prompt comes from there."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, TypeGuard

import mlx.core as mx
import numpy as np

from mlx_spec.engine.checks import whole_number
from mlx_spec.engine.images import PromptImage, prefix_key
from mlx_spec.engine.state import common_prefix_length
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.attachments import before_question
from mlx_spec.formats.history import with_system_text
from mlx_spec.formats.json_schema import schema_as_given
from mlx_spec.formats.messages import (
    PrefilledThought,
    check_places_of_images,
    is_prefill,
    normalize_messages,
    prefilled_thought,
)
from mlx_spec.formats.reply_format import Message, ReplyFormat
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.formats.thinking import requested_thinking
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.options import ResolvedOptions
from mlx_spec.prompting.chat_template import PLACEHOLDER, RenderedPrompt, apply_template, check_text
from mlx_spec.prompting.images import PromptImages
from mlx_spec.prompting.infill import Gap, Infill, infill_prompt
from mlx_spec.prompting.length_guard import check_length, check_text_length

PromptInput = str | Sequence[int] | mx.array | np.ndarray | Sequence[Message]

SCHEMA_INSTRUCTION = "Answer with JSON that follows this schema:\n"
TEMPLATE_SLACK = 16  # The chat template may rewrite this many tokens at the end of a prompt in the next turn.
CHECKPOINT_INTERVAL = 256  # tokens
REGULAR_CHECKPOINTS = 4
CURSOR_INTERVAL = 8  # Just before an editor's cursor, the checkpoints are so many tokens apart.
CURSOR_CHECKPOINTS = 4


class ChatTurn(NamedTuple):
    """The facts about a chat's prompt that parsing its reply needs, and that its tokens do not show.

    Attributes:
        reply_format: The format in which the prompt asks for tool calls.
        prefill: The start of the assistant's answer, with which the prompt ends. It is usually empty.
        may_think: False if thinking has been switched off. Not every template shows that at the end of the prompt.
        thought: The reasoning with which the prompt ends, if the last message gave that in place of an answer.
    """

    reply_format: ReplyFormat
    prefill: str
    may_think: bool
    thought: PrefilledThought | None

    @property
    def continues_thought(self) -> bool:
        return self.thought is not None and not self.thought.closing


@dataclass(frozen=True)
class Prompt:
    """All that the model is given. The request, the scheduler and the prefix cache pass it on whole.

    Attributes:
        turn: It is None unless the prompt was made of messages.
        keeps_first_space: Whether the reply will be read as the rest of the prompt's text. It then keeps the space
            before its first word, which mlx-lm drops.
        is_reused: Whether later prompts, which are not known yet, are likely to start with much of this one.
        checkpoints: The lengths at which they will probably differ from it, if the cache needs a checkpoint there.
        images: The spans of `tokens` that stand for images.
        gap: It is None unless the model is to fill in the middle.
        salt: Only prompts with the same salt share a prefix.
    """

    tokens: list[int]
    turn: ChatTurn | None
    keeps_first_space: bool
    is_reused: bool
    checkpoints: Sequence[int]
    images: tuple[PromptImage, ...] = ()
    gap: Gap | None = None
    salt: bytes = b""

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def prefix_key(self) -> list[int]:
        return prefix_key(self.tokens, [image.span for image in self.images], self.salt)

    @property
    def stable_length(self) -> int:
        """A later prompt that shares so many tokens continues the same conversation, or edits at the same place."""
        end = len(self) if self.gap is None else self.gap.cursor
        return max(end - TEMPLATE_SLACK, end * 9 // 10)


def prepare(
    given: PromptInput | Infill,
    options: ResolvedOptions,
    *,
    keeps_first_space: bool = False,
    is_reused: bool = False,
    may_overflow: bool = False,
) -> Prompt:
    """Return the prompt for a string, token ids, messages or an `Infill`, or raise an `ArgumentError`.

    Args:
        given: The chat template is applied only to messages.
        options: Those of the request.
        keeps_first_space, is_reused: As in `Prompt`. Messages and an `Infill` decide the first by themselves.
        may_overflow: Refuse only a prompt that is far beyond the context length, because it is only to be counted.
    """
    context_length = options.model.context_length
    turn = None
    gap = None
    messages: list[Message] = []
    tokens: object = given
    images = PromptImages(options)
    spans: tuple[PromptImage, ...] = ()
    if is_conversation(given):
        check_length(len(given), context_length)
        messages = normalize_messages(given, images.text_for)
        check_places_of_images(messages)
        turn = _chat_turn(messages, options)
        keeps_first_space = bool(turn.prefill) or turn.continues_thought
        rendered = _render(_with_schema(messages, options.answer_type), turn, options, context_length)
        tokens, spans = images.expand(rendered)
    elif options.template_keyword is not None:
        raise ArgumentError(
            f"{options.template_keyword} is for the chat template. Give a list of messages as the prompt."
        )
    elif isinstance(given, str):
        tokens = _encode(given, options)
    elif isinstance(given, Infill):
        tokens, gap = infill_prompt(given, options)
        keeps_first_space = True
    tokens = checked_tokens(
        tokens, options.model.vocab_size, None if may_overflow else context_length, options.cached_positions
    )
    checkpoints = []
    if is_reused and _needs_checkpoints(options):
        lengths = [len(tokens), *_near_end(tokens)]
        if turn is not None:
            lengths = _chat_checkpoints(tokens, messages, turn, images, options)
        if gap is not None:
            lengths = _gap_checkpoints(gap)
        lengths += [image.span.end for image in spans[-1:]]  # Another question about the same image resumes there.
        checkpoints = [min(length, len(tokens) - 1) for length in lengths]  # The last token always needs a pass.
    return Prompt(tokens, turn, keeps_first_space, is_reused, checkpoints, spans, gap, options.salt)


def is_conversation(given: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], dict)


def checked_tokens(given: object, vocab_size: int, context_length: int | None, cached_positions: int = 0) -> list[int]:
    """Return a list, a tuple or a 1-D array of token ids as a list, if it fits in after `cached_positions`."""
    tokens = given
    if isinstance(given, mx.array | np.ndarray):
        check_length(given.size, context_length, is_exact=True)
        tokens = given.tolist()
    if not isinstance(tokens, list | tuple):
        raise ArgumentError(f"A prompt is a string or a list of token ids or messages, not {type(given).__name__}.")
    if not tokens:
        raise ArgumentError("The prompt is empty. Give it some text.")
    check_length(cached_positions + len(tokens), context_length, is_exact=True)
    # The usual case is checked first, because checking each token by itself is slow for a long prompt.
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocab_size:
        return list(tokens)
    return [whole_number("A token id", token, 0, vocab_size - 1) for token in tokens]


def _encode(text: str, options: ResolvedOptions) -> list[int]:
    """Return the token ids of a text prompt. A BOS token is added unless the text already starts with one."""
    if not text:
        return []
    tokenizer = options.tokenizer
    check_text_length(tokenizer, text, options.model.context_length)
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(check_text(text), add_special_tokens=not has_bos)


def _chat_turn(messages: list[Message], options: ResolvedOptions) -> ChatTurn:
    reply_format = template_profile(options.tokenizer).format_for(options.holds_calls)
    thought = prefilled_thought(messages, reply_format)
    prefill = messages[-1]["content"] if is_prefill(messages[-1]) and thought is None else ""
    return ChatTurn(reply_format, prefill, requested_thinking(options.variables) is not False, thought)


def _render(
    messages: list[Message], turn: ChatTurn, options: ResolvedOptions, context_length: int | None = None
) -> RenderedPrompt:
    tools = {} if options.tools is None else {"tools": options.tools.schemas}
    return apply_template(options.tokenizer, messages, turn.reply_format, options.variables | tools, context_length)


def _with_schema(messages: list[Message], schema: object) -> list[Message]:
    """Return the messages with the JSON schema of the answer, if there is one, before the user's last text.

    A grammar alone gives valid JSON, but leaves the model to guess what each field means. In the system message, a
    schema that changes would spoil the prefix cache of the whole conversation. After the text, a small model tends to
    copy from it.
    """
    if schema is None:
        return messages
    text = SCHEMA_INSTRUCTION + json.dumps(schema_as_given(schema), ensure_ascii=False)
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return with_system_text(messages, text)
    last = questions[-1]
    question = {**messages[last], "content": before_question(text, messages[last]["content"])}
    return [*messages[:last], question, *messages[last + 1 :]]


def _needs_checkpoints(options: ResolvedOptions) -> bool:
    """Return whether a later request can return to a point within the prompt only through a cache checkpoint."""
    with engine_stream():
        return not options.model.target.make_cache(options.settings.cache).can_rewind


def _chat_checkpoints(
    tokens: list[int], messages: list[Message], turn: ChatTurn, images: PromptImages, options: ResolvedOptions
) -> list[int]:
    """Return how much of a chat's prompt the likely later prompts will share."""

    def shared_with(later: list[Message]) -> int:
        try:
            return common_prefix_length(tokens, images.expand(_render(later, turn, options))[0])
        except ArgumentError:  # The template does not allow such a conversation.
            return 0

    question = {"role": "user", "content": PLACEHOLDER}
    answer = {"role": "assistant", "content": PLACEHOLDER}
    system = takewhile(lambda message: message["role"] == "system", messages)
    new_conversation = shared_with([*system, question])
    other_question = shared_with([*messages[:-1], question])
    next_turn = shared_with([*messages, answer, question])  # The template may then drop this reply's reasoning.
    lengths = [new_conversation, other_question, next_turn]
    if next_turn < len(tokens) - TEMPLATE_SLACK:
        # A new question would rewrite this whole turn. The next step of a tool loop changes only its end.
        lengths.append(len(tokens) - TEMPLATE_SLACK)
    if messages[-1]["role"] == "user":
        lengths += [length for length in _near_end(tokens) if length > other_question]
    return lengths


def _gap_checkpoints(gap: Gap) -> list[int]:
    """Return where an editor's next prompt may resume: after a keystroke, higher up in the file, or in another file.

    Most of the lengths are multiples of an interval. So the next prompt has them already, and needs no pass for each.
    """
    at_cursor = range(CURSOR_INTERVAL, gap.cursor + 1, CURSOR_INTERVAL)[-CURSOR_CHECKPOINTS:]
    higher_up = range(CHECKPOINT_INTERVAL, gap.cursor, CHECKPOINT_INTERVAL)[-REGULAR_CHECKPOINTS // 2 :]
    return [length for length in (gap.snippets_end, *higher_up, *at_cursor) if length >= CURSOR_INTERVAL]


def _near_end(tokens: list[int]) -> range:
    """Return regular lengths among the last tokens. Another question about the same document resumes at one of them."""
    return range(CHECKPOINT_INTERVAL, len(tokens), CHECKPOINT_INTERVAL)[-REGULAR_CHECKPOINTS:]
