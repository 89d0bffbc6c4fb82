"""Finds out what a tokenizer's chat template can do, by rendering a few small conversations with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from jinja2 import TemplateError

from mlx_spec.formats.attachments import with_image_parts
from mlx_spec.formats.call_ids import IdForm, any_id, nine_characters, with_call_ids, with_tool_name
from mlx_spec.formats.gemma import GemmaFormat
from mlx_spec.formats.harmony import CHANNEL, MESSAGE, HarmonyFormat
from mlx_spec.formats.history import one_call_per_message, tool_loops_as_text
from mlx_spec.formats.json_calls import HermesFormat, LlamaFormat, PlainFormat, SmolLM3Format
from mlx_spec.formats.mlx_lm_calls import MlxLmFormat
from mlx_spec.formats.qwen_xml import QwenXmlFormat
from mlx_spec.formats.reply_format import Message, ReplyFormat
from mlx_spec.formats.tools import ToolSchema

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

TEMPLATE_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    RuntimeError,
)
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
USUAL_EFFORTS = ("low", "medium", "high")  # those of a template that takes any word, such as gpt-oss's
FORMATS_BY_MLX_LM_PARSER = {"json_tools": HermesFormat, "qwen3_coder": QwenXmlFormat, "gemma4": GemmaFormat}
HERMES_EXAMPLE = re.compile(r'<tool_call>\s*\{"name": [^\n]*"arguments"')

NEEDLE = "needle_7f3a"  # No template writes this by itself.
QUESTION = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "Hello"}
TOOL: ToolSchema = {
    "type": "function",
    "function": {"name": "look", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}

# This goes before a chat template that ignores `tool_calls`, and writes the calls into their message's content. It has
# to be done in the template, because tags that came with the content would be encoded as ordinary text.
CALLS_INTO_CONTENT = r"""
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if message.tool_calls -%}
        {%- set calls -%} CALLS {%- endset -%}
        {%- set message = dict(message, content=[message.content, calls] | select | join("\n")) -%}
    {%- endif -%}
    {%- set rewritten.messages = rewritten.messages + [message] -%}
{%- endfor -%}
{%- set messages = rewritten.messages %}
"""


@dataclass(frozen=True)
class ToolLoops:
    """How a chat template has to be given calls and their results, so that it shows them all.

    Attributes:
        id_form: The form of the calls' ids.
        rewrite: What is done to the messages after the format's own `fit_history`.
        template: The template to use in its place for messages with calls, if it would drop those.
        needs_answer: Whether the assistant has to answer after a result, before the user may speak.
    """

    id_form: IdForm = any_id
    rewrite: Callable[[list[Message]], list[Message]] = list
    template: str | None = None
    needs_answer: bool = False

    def fit(self, messages: list[Message], tools: list[ToolSchema] | None, reply_format: ReplyFormat) -> list[Message]:
        return self.rewrite(reply_format.fit_history(with_call_ids(messages, self.id_form), tools))


@dataclass(frozen=True)
class TemplateProfile:
    """What one chat template can do.

    Attributes:
        own_format: The format in which the model was trained to reply.
        plain_format: Our own convention for tool calls, which any template can carry.
        shows_system: Whether it renders a system message at the start.
        keeps_system: Whether it still does if the last message is not the user's.
        shows_late_system: Whether it renders one after other messages.
        shows_lone_result: Whether it renders a tool's result that follows no call.
        alternates: Whether it demands that the user and the assistant take turns, and that the user begins.
        takes_empty_answer: Whether it accepts a message of the assistant's that has no text.
        needs_parts: Whether it shows a content only if that is a list of parts.
        efforts: The levels of reasoning effort that it knows, the lowest first.
        tool_loops: How it has to be given calls and their results.
    """

    own_format: ReplyFormat
    plain_format: ReplyFormat
    shows_system: bool
    keeps_system: bool
    shows_late_system: bool
    shows_lone_result: bool
    alternates: bool
    takes_empty_answer: bool
    needs_parts: bool
    efforts: tuple[str, ...]
    tool_loops: ToolLoops

    def format_for(self, needs_held_calls: bool) -> ReplyFormat:
        """Return the model's own format, or the plain one if calls must be constrained and its own has no grammar."""
        return self.plain_format if needs_held_calls and not self.own_format.can_hold_calls else self.own_format

    def nearest_effort(self, effort: str) -> str:
        """Return the template's level that is nearest to `effort`. Of two that are equally near, it is the higher."""
        if not self.efforts or effort not in ("none", *EFFORTS):
            return effort
        wanted = 0 if effort == "none" else EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda level: abs(EFFORTS.index(level) - wanted))


# A caller may change a tokenizer's template, so each of Hugging Face's tokenizers can have several profiles.
_profiles: WeakKeyDictionary[object, dict[tuple[object, ...], TemplateProfile]] = WeakKeyDictionary()


def template_profile(tokenizer: "TokenizerWrapper") -> TemplateProfile:
    known = _profiles.setdefault(tokenizer._tokenizer, {})
    key = (str(tokenizer.chat_template), tokenizer.has_chat_template, tokenizer.tool_parser)
    if key not in known:
        known[key] = _examine(tokenizer)
    return known[key]


def shows_role(tokenizer: "TokenizerWrapper", role: str) -> bool:
    """Return whether the template renders a message of this role, at the start and later. Many pass over it."""
    message = {"role": role, "content": NEEDLE}
    return _shows(tokenizer, message, QUESTION) and _shows(tokenizer, QUESTION, message, QUESTION)


def _shows(tokenizer: "TokenizerWrapper", *messages: Message) -> bool:
    return not tokenizer.has_chat_template or NEEDLE in (_render(tokenizer, list(messages)) or "")


def _shows_anywhere(tokenizer: "TokenizerWrapper", message: Message) -> bool:
    return _shows(tokenizer, QUESTION, REPLY, QUESTION, message) and _shows(tokenizer, QUESTION, REPLY, message)


def _examine(tokenizer: "TokenizerWrapper") -> TemplateProfile:
    system = {"role": "system", "content": NEEDLE}
    question = {**QUESTION, "content": NEEDLE}
    reply = {**REPLY, "content": NEEDLE}
    out_of_turn = [(question, QUESTION), (reply, QUESTION), (QUESTION, REPLY, reply, QUESTION)]
    alternates = not all(_shows(tokenizer, *messages) for messages in out_of_turn)
    own_format = _format_class(tokenizer)(tokenizer)
    return TemplateProfile(
        own_format=own_format,
        plain_format=PlainFormat(tokenizer),
        shows_system=_shows(tokenizer, system, QUESTION),
        keeps_system=_shows(tokenizer, system, QUESTION, REPLY),
        shows_late_system=not alternates and _shows_anywhere(tokenizer, system),
        shows_lone_result=not alternates and _shows_anywhere(tokenizer, {"role": "tool", "content": NEEDLE}),
        alternates=alternates,
        takes_empty_answer=_shows(tokenizer, question, {**REPLY, "content": ""}, question),
        needs_parts=not _shows(tokenizer, question) and _shows(tokenizer, *with_image_parts([question], True)[0]),
        efforts=_efforts(tokenizer),
        tool_loops=_tool_loops(tokenizer, own_format),
    )


def _render(tokenizer: "TokenizerWrapper", messages: list[Message], **variables: object) -> str | None:
    """Return the prompt as text, or None if the template refuses."""
    if not tokenizer.has_chat_template:
        return None
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    except TEMPLATE_ERRORS:
        return None


def _format_class(tokenizer: "TokenizerWrapper") -> type[ReplyFormat]:
    if _asks_for_hermes_calls(_render(tokenizer, [QUESTION], xml_tools=[NEEDLE]) or ""):
        return SmolLM3Format
    if tokenizer.has_tool_calling:
        parser_name = getattr(tokenizer.tool_parser, "__module__", "").removeprefix("mlx_lm.tool_parsers.")
        return FORMATS_BY_MLX_LM_PARSER.get(parser_name, MlxLmFormat)
    if not tokenizer.has_thinking and len(tokenizer.encode(CHANNEL + MESSAGE, add_special_tokens=False)) == 2:
        return HarmonyFormat
    prompt = _render(tokenizer, [QUESTION], tools=[{**TOOL, "function": {**TOOL["function"], "name": NEEDLE}}]) or ""
    if _asks_for_hermes_calls(prompt):
        return HermesFormat
    return LlamaFormat if NEEDLE in prompt and "<|start_header_id|>" in prompt else PlainFormat


def _asks_for_hermes_calls(prompt: str) -> bool:
    """Return whether a prompt shows the tool, and an example of a call. mlx-lm goes by the template's source alone."""
    return NEEDLE in prompt and HERMES_EXAMPLE.search(prompt) is not None


def _tool_loops(tokenizer: "TokenizerWrapper", own_format: ReplyFormat) -> ToolLoops:
    """Return the least change with which the template shows a loop. The last resort is to give the loop as text."""

    def shows_all(loops: ToolLoops, count: int, *later: Message) -> bool:
        names, values, texts = ([f"{NEEDLE}_{kind}{number}" for number in range(count)] for kind in "abc")
        calls = [
            {"id": f"a_client_id_{number}", "type": "function", "function": {"name": name, "arguments": {"a": value}}}
            for number, (name, value) in enumerate(zip(names, values, strict=True))
        ]
        # The results name no tool, so that a name in the prompt can come only from its call.
        results = [{"role": "tool", "name": "look", "content": text} for text in texts]
        messages: list[Message] = [QUESTION, {**REPLY, "content": "", "tool_calls": calls}, *results, *later]
        variables = own_format.tool_variables([TOOL]) | ({"chat_template": loops.template} if loops.template else {})
        prompt = _render(tokenizer, loops.fit(messages, [TOOL], own_format), **variables) or ""
        return all(needle in prompt for needle in names + values + texts)

    if isinstance(own_format, PlainFormat):
        return ToolLoops()
    options = [ToolLoops(form) for form in (any_id, nine_characters, with_tool_name)]
    if own_format.calls_template is not None and isinstance(tokenizer.chat_template, str):
        start = CALLS_INTO_CONTENT.replace("CALLS", own_format.calls_template)
        options.append(ToolLoops(template=start + tokenizer.chat_template))
    loops = next((option for option in options if shows_all(option, 1)), None)
    if loops is None:
        return ToolLoops(rewrite=tool_loops_as_text)
    if not shows_all(loops, 2):
        loops = replace(loops, rewrite=one_call_per_message)
    if not shows_all(loops, 1, QUESTION):
        loops = replace(loops, needs_answer=True)
    return loops


def _efforts(tokenizer: "TokenizerWrapper") -> tuple[str, ...]:
    prompts = {level: _render(tokenizer, [QUESTION], reasoning_effort=level) for level in EFFORTS}
    if len(set(prompts.values())) == 1:
        return ()
    accepted = tuple(level for level, prompt in prompts.items() if prompt is not None)
    return USUAL_EFFORTS if accepted == EFFORTS else accepted
