"""The format of any other family whose tool calls mlx-lm can parse, such as GLM, Kimi, MiniMax and Mistral."""

from typing import TYPE_CHECKING

from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading
from mlx_spec.formats.json_text import dump_json
from mlx_spec.formats.parts import CallWriter
from mlx_spec.formats.reply_format import TOOL, ReplyFormat, ReplyRules, Transition
from mlx_spec.formats.tools import ToolSet

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

# What mlx-lm's tool parsers raise for text that is not a call.
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, IndexError, SyntaxError, OverflowError, RecursionError)


class MlxLmFormat(ReplyFormat):
    """Finds the text of a call by mlx-lm's markers, and gives it to mlx-lm's parser. Nothing of it is streamed."""

    can_hold_calls = False

    def __init__(self, tokenizer: "TokenizerWrapper") -> None:
        super().__init__(tokenizer)
        self.call_start = tokenizer.tool_call_start
        self._end_markers = [tokenizer.tool_call_end] if tokenizer.tool_call_end else []
        self._parse = tokenizer.tool_parser

    def call_transitions(self, rules: ReplyRules) -> list[Transition]:
        listed_states = [state for pairs in self._mlx_lm_transitions.values() for _, state in pairs]
        return [] if TOOL in listed_states else super().call_transitions(rules)

    def read_call(self, cursor: Cursor, call: CallWriter, tools: ToolSet, has_grammar: bool) -> Reading[None]:
        yield from cursor.expect(self.call_start)
        pieces: list[str] = []
        yield from cursor.stream_until(self._end_markers, pieces.append)
        yield from cursor.accept(*self._end_markers)
        try:
            parsed = self._parse("".join(pieces), tools.schemas)
            found = parsed if isinstance(parsed, list) else [parsed]
            calls = [(item["name"], item.get("id"), dump_json(dict(item["arguments"]))) for item in found]
        except PARSE_ERRORS as error:
            raise MalformedCall from error
        if not calls:
            raise MalformedCall
        for name, call_id, arguments in calls:
            call.start(name, call_id)
            call.write(arguments)
            call.finish()
