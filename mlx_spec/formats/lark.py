"""Writes a grammar in the dialect of Lark that llguidance reads."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from mlx_spec.formats.patterns import STANDARD_FORMATS
from mlx_spec.formats.schema_types import INEXACT, alternatives, listed_properties, patterns_of, required_names
from mlx_spec.formats.tools import JsonSchema

# With free whitespace a model can go on forever. A schema's own "x-guidance" overrides these defaults.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
TAG = re.compile(r"(<[^<>]+>)")  # the shape of a control token
END_ANCHOR = re.compile(r"(?<!\\)((?:\\\\)*)\$$")  # a final dollar sign that is not escaped

# Only llguidance's own compiler enforces these keywords, and it writes nothing but JSON.
JSON_ONLY_KEYWORDS = frozenset(
    {"not", "if", "contains", "prefixItems", "uniqueItems", "propertyNames", "patternProperties", "$dynamicRef"}
    | {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties", "unevaluatedItems"}
)
NEUTRAL_VALUES = {"uniqueItems": False, "minProperties": 0}


class GrammarWriter:
    """Collects the rules of one grammar. Its methods return expressions, which can stand in the body of a rule.

    Attributes:
        free_text: Any tokens, up to one that the grammar expects next. That one must be a control token. The matcher
            passes over such text by itself, so long reasoning costs llguidance nothing.
    """

    def __init__(self, control_tokens: Mapping[str, int], free_token: int) -> None:
        """Start an empty grammar.

        Args:
            control_tokens: The ids of the tokens that no text in a grammar can match, such as `<tool_call>`.
            free_token: An id beyond the vocabulary, which stands for free text.
        """
        self._control_tokens = control_tokens
        self._rules: list[str] = []
        self.free_text = f"<[{free_token}]>*"

    def grammar(self, start: str) -> str:
        """Return the text of the grammar that matches the expression `start`."""
        text = "\n".join([f"start: {start}", *self._rules])
        # A schema may demand a string that spells a control token. llguidance would force that token, and then fail.
        if any(tag in self._control_tokens for tag in TAG.findall(text)):
            return '%llguidance {"no_forcing": true}\n' + text
        return text

    def declare(self) -> str:
        """Return the name for a new rule, so that its own body can refer to it."""
        self._rules.append("")
        return f"rule_{len(self._rules) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._rules[int(name.removeprefix("rule_"))] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str, attributes: str = "") -> str:
        return self.define(self.declare(), body, attributes)

    def terminal(self, body: str) -> str:
        """Return the name of a new terminal. Only in one of those can regular expressions be intersected."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(one_of(options))

    def literal(self, text: str) -> str:
        """Match `text` exactly. The control tokens in it are matched as tokens."""
        expressions = []
        plain = ""
        for piece in TAG.split(text):
            if piece in self._control_tokens:
                expressions += [quoted(plain), f"<[{self._control_tokens[piece]}]>"]
                plain = ""
            else:
                plain += piece
        expressions.append(quoted(plain))
        return " ".join(expression for expression in expressions if expression != '""') or '""'

    def starts_with_control_token(self, text: str) -> bool:
        return self.literal(text).startswith("<[")

    def json(self, schema: JsonSchema, root: JsonSchema | None = None) -> str:
        """Match JSON that follows `schema`. If it is a part of a larger schema, its references point into `root`."""
        guidance = schema.get("x-guidance")
        schema = {**schema, "x-guidance": {**SPACING, **(guidance if isinstance(guidance, dict) else {})}}
        text = json.dumps(schema)
        if root is not None and '"$ref"' in text:
            text = json.dumps({**schema, "$defs": {"root": root}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self.rule(f"%json {text}")


def one_of(options: Iterable[str]) -> str:
    """Return the body of a rule that matches any of `options`, or raise a `ValueError` if there are none."""
    body = " | ".join(options)
    if not body:
        raise ValueError("no value satisfies a part of it")
    return body


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def raw_string(schema: JsonSchema, excluded: Iterable[str] = ()) -> str:
    """Return the expression for a string that follows a simple schema, and is written without quotes or escapes.

    The string matches none of the regular expressions `excluded`.
    """
    patterns = [f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"]
    patterns += map(_matching_whole_string, patterns_of(schema))
    if str(schema.get("format")) in STANDARD_FORMATS:
        patterns.append(STANDARD_FORMATS[schema["format"]])
    terms = [f"/{regex_to_lark(pattern)}/" for pattern in patterns]
    terms += [f"~/{regex_to_lark(pattern)}/" for pattern in excluded]
    return f"({' & '.join(terms)})"


def _matching_whole_string(pattern: str) -> str:
    """Convert a schema's pattern, which may match anywhere in a string unless it has anchors."""
    body, end_anchors = END_ANCHOR.subn(r"\1", pattern.removeprefix("^"))
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if end_anchors else "(?s:.*)"
    if not before and not after:
        body = body.replace("$|^", "|")
    return f"{before}(?:{body}){after}"


def refuse_inexact(schema: JsonSchema) -> None:
    """Raise a `ValueError` if a simple schema allows more than the one that it stands for."""
    if INEXACT in schema:
        raise ValueError(f"this model's format for tool calls does not support {schema[INEXACT]}")


def refuse_json_only_keywords(schema: JsonSchema) -> None:
    """Raise a `ValueError` if a simple schema cannot be enforced outside JSON."""
    refuse_inexact(schema)
    found = [key for key in sorted(JSON_ONLY_KEYWORDS & schema.keys()) if schema[key] is not NEUTRAL_VALUES.get(key)]
    if isinstance(schema.get("items"), list):
        found.append("a list as items")
    if found:
        raise ValueError(f"this model's format for tool calls does not support {found[0]}")


def writable_properties(schema: JsonSchema, root: JsonSchema, name_pattern: str) -> dict[str, object]:
    """Return the properties that a simple schema lists, without the optional ones that no value satisfies.

    Raises:
        ValueError: If a name does not match `name_pattern`, so that the format could not tell where it ends.
    """
    properties = {}
    for name, part in listed_properties(schema).items():
        if not re.fullmatch(name_pattern, name):
            raise ValueError(f"this model's format for tool calls cannot write the name {name!r}")
        if name in required_names(schema) or alternatives(part, root):
            properties[name] = part
    return properties
