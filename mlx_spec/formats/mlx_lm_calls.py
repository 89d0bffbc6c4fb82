"""The format of any other family whose tool calls mlx-lm can parse, such as GLM, Kimi, MiniMax and Mistral."""

import re
from typing import TYPE_CHECKING, Any

from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading
from mlx_spec.formats.json_text import dump_json
from mlx_spec.formats.parts import PendingCall
from mlx_spec.formats.reply_format import TOOL, ReplyFormat, ReplyRules, Transition
from mlx_spec.formats.schema_types import listed_properties
from mlx_spec.formats.tools import JsonSchema

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

# What mlx-lm's tool parsers raise for text that is not a call.
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, IndexError, SyntaxError, OverflowError, RecursionError)
# LFM2 writes its calls as a list of Python's calls.
PYTHONIC_CALLS = """
{{- "<|tool_call_start|>[" -}}
{%- for call in message.tool_calls -%}
    {{- call.function.name }}(
    {%- for name, value in call.function.arguments | items -%}
        {{- name }}={{ value if value is boolean or value is none else value | tojson }}{{ "" if loop.last else ", " -}}
    {%- endfor -%}
    ){{ "" if loop.last else ", " -}}
{%- endfor -%}
{{- "]<|tool_call_end|>" -}}
"""


class MlxLmFormat(ReplyFormat):
    """Finds the text of a call by mlx-lm's markers, and gives it to mlx-lm's parser."""

    can_hold_calls = False

    def __init__(self, tokenizer: "TokenizerWrapper") -> None:
        super().__init__(tokenizer)
        self.call_start = tokenizer.tool_call_start
        self._end_markers = [tokenizer.tool_call_end] if tokenizer.tool_call_end else []
        self._parse = tokenizer.tool_parser
        if self.call_start == "<|tool_call_start|>":
            self.calls_template = PYTHONIC_CALLS

    def call_transitions(self, rules: ReplyRules) -> list[Transition]:
        listed_states = [state for pairs in self._mlx_lm_transitions.values() for _, state in pairs]
        return [] if TOOL in listed_states else super().call_transitions(rules)

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        yield from cursor.expect(self.call_start)
        mark = cursor.mark()
        yield from cursor.skip_to(*self._end_markers)
        text = cursor.read_since(mark)
        if not (yield from cursor.accept(*self._end_markers)) and cursor.is_cut:
            raise MalformedCall
        try:
            parsed = self._parse(text, call.tools.schemas)
            found = parsed if isinstance(parsed, list) else [parsed]
            calls = [(item["name"], item.get("id"), dict(item["arguments"])) for item in found]
        except PARSE_ERRORS as error:
            raise MalformedCall from error
        if not calls:
            raise MalformedCall
        all_arguments = [arguments for _, _, arguments in calls]
        for name, call_id, arguments in calls:
            call.start(name)
            if _has_lost_argument(text, call.tools.parameters_of(name), all_arguments):
                raise MalformedCall
            call.finish(dump_json(arguments), call_id)


def _has_lost_argument(text: str, schema: JsonSchema, all_arguments: list[dict[str, Any]]) -> bool:
    """Return whether a call's text has a key of `schema` that is nowhere in its parsed arguments.

    mlx-lm's parsers pass over an argument whose closing tag is missing, or take it into the value before it.
    """
    parsed = dump_json(all_arguments)
    for name in listed_properties(schema):
        is_written = re.search(f'[>"=]{re.escape(name)}["<>]', text)
        if is_written and f"{dump_json(name)}:" not in parsed and dump_json(dump_json(name))[1:-1] not in parsed:
            return True
    return False
