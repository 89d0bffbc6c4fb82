"""The schemas that Pydantic and Zod write are enforced, or refused by the property and the cause."""

import datetime
import enum
import ipaddress
import json
import re
from decimal import Decimal
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from mlx_spec import MlxSpecError
from mlx_spec.formats.grammar import grammar_vocabulary, reply_matcher
from mlx_spec.formats.json_schema import prepared_schema
from mlx_spec.formats.patterns import without_lookaheads
from mlx_spec.formats.reply_format import Opening, ReplyRules
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.formats.tools import checked_tools
from tests.support.families import ONE_PER_FORMAT, rendered_calls, tool
from tests.support.requests import chat_tokens


class Level(enum.IntEnum):
    LOW = 1


class Pet(pydantic.BaseModel):
    name: str


UUID4 = "12345678-1234-4234-8234-123456789abc"
# A type, a value that it takes, and one that it does not.
TYPES = [
    (Path, "a/b.txt", None),
    (bytes, "abc", None),
    (pydantic.SecretStr, "abc", None),
    (pydantic.UUID4, UUID4, UUID4.replace("-4", "-1")),
    (pydantic.Base64Bytes, "YQ==", "Y"),
    (pydantic.IPvAnyAddress, "fe80::1", "1.2.3"),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    (pydantic.AnyUrl, "https://example.com/a?b=c", "no scheme"),
    (datetime.timedelta, "P1DT2H", "soon"),
    (Fraction, "1/3", "a third"),
    (tuple[int, str], [1, "a"], ["a", 1]),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
    (dict[Literal["a", "b"], dict[Literal["c", "d", "e"], Pet]], {"a": {"d": {"name": "x"}}}, {"a": {"d": {}}}),
    (dict[Level, int], {"1": 1}, {"2": 1}),
    (dict[datetime.date, int], {"2020-01-31": 1}, {"today": 1}),
    (dict[pydantic.constr(max_length=2), int], {"ab": 1}, {"abc": 1}),
    (dict[pydantic.constr(pattern="^x+$"), int], {"xx": 1}, {"y": 1}),
]
# Pydantic's own schemas of these allow more than the types do.
EXACT_TYPES = [
    (Decimal, "1.99", "1.99 cents"),
    (pydantic.condecimal(max_digits=4, decimal_places=2), "12.34", "123.4"),
    (pydantic.condecimal(gt=0, decimal_places=2), 1.25, 1.255),
    (pydantic.NaiveDatetime, "2020-01-31T10:00:00", "2020-01-31T10:00:00Z"),
    (pydantic.HttpUrl, "https://example.com/", "ftp://example.com/"),
    (dict[int, set[int]], {"-3": [1]}, {"x": [1]}),
]


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


# Zod 4.1 and 4.6, zod-to-json-schema and Pydantic 2.12 write these.
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
SCHEMAS = [
    (string(EMAIL, format="email"), "a.b@example.com", "a..b@example.com"),
    (string(EMAIL), "a@example.com", ".a@example.com"),
    (string(DURATION, format="duration"), "PT5M", "PT"),
    (string(r"^(?=.*[A-Z])(?=.*\d).{4,8}$"), "abC1", "abcd1"),
    (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.5", "-."),
    (string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), "123.45", "."),
    ({"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, "abz", "ab"),
    ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, {}, {"k": 1}),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": False}, [1, 1], ["a"]),
    ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, "a"),
]


def matcher_for(tokenizer, **rules):
    vocabulary = grammar_vocabulary(tokenizer, 512, frozenset(tokenizer.eos_token_ids))
    rules = ReplyRules(Opening.BEFORE_ANSWER, has_grammar=True, **rules)
    return reply_matcher(vocabulary, template_profile(tokenizer).own_format, rules)


def accepts(tokenizer, matcher, text):
    for token in tokenizer.encode(text, add_special_tokens=False):
        if (matcher := matcher.after(token)) is None:
            return False
    return matcher.allows(tokenizer.eos_token_id)


def strict_tool(parameters):
    return checked_tools([{"name": "f", "parameters": parameters, "strict": True}], "f", None)


def verdicts(family, name, schema, values):
    """Return whether each value of `a` is allowed, in an answer or else in a call of the family `name`."""
    tokenizer = family("qwen3" if name == "answer" else name)[1]
    if name == "answer":
        matcher = matcher_for(tokenizer, schema=prepared_schema(schema))
        texts = [json.dumps({"a": value}) for value in values]
    else:
        matcher = matcher_for(tokenizer, tools=strict_tool(schema))
        texts = [rendered_calls(tokenizer, name, ("f", {"a": value})) for value in values]
    return [accepts(tokenizer, matcher, text) for text in texts]


def is_valid(model, value):
    try:
        model.model_validate_json(json.dumps({"a": value}))
    except pydantic.ValidationError:
        return False
    return True


PLACES = ["answer", "qwen3.5", "gemma-4"]


@pytest.mark.parametrize("name", PLACES)
def test_a_grammar_agrees_with_pydantic(family, name):
    for annotation, *values in TYPES + (EXACT_TYPES if name == "answer" else []):
        model = pydantic.create_model("Model", a=(annotation, ...))
        values = [value for value in values if value is not None]
        schema = model if (annotation, *values) in EXACT_TYPES else model.model_json_schema()
        expected = [True, False][: len(values)]
        assert verdicts(family, name, schema, values) == expected, annotation
        assert [is_valid(model, value) for value in values] == expected, annotation


@pytest.mark.parametrize("name", PLACES)
def test_a_grammar_agrees_with_jsonschema(family, name):
    for part, *values in SCHEMAS:
        schema = {"type": "object", "properties": {"a": part}, "required": ["a"]}
        assert [jsonschema.Draft202012Validator(part).is_valid(value) for value in values] == [True, False]
        assert verdicts(family, name, schema, values) == [True, False], part


@pytest.mark.parametrize(
    "lookahead",
    [
        "!a",
        "!ab",
        "!ab$",
        "!$",
        "![^a]b",
        r"!.*\.",
        r"!.*\.\.",
        "!.*[ab]{2}",
        "!.*a$",
        "![ab]*$",
        "!a+$",
        "=a|b",
        "=.b$",
    ],
)
def test_a_rewritten_lookahead_matches_the_same_strings(lookahead):
    pattern = f"^(?{lookahead}).{{0,3}}$"
    rewritten = without_lookaheads(pattern)
    assert not re.search(r"\(\?[=!]", "".join(rewritten))
    for text in ("".join(letters) for length in range(5) for letters in product("ab.", repeat=length)):
        assert all(re.search(each, text) for each in rewritten) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (string("^a(?!b)c*"), "lookaround"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 3}}, "propertyNames"),
    ],
)
def test_a_refusal_names_the_property_and_the_cause(family, name, part, cause):
    schema = {"properties": {"a": {"type": "object", "properties": {"inner": part}}}}
    with pytest.raises(MlxSpecError, match=rf"'a\.inner'.*{cause}"):
        verdicts(family, name, schema, [])


@pytest.mark.parametrize("name", ONE_PER_FORMAT)
@pytest.mark.parametrize("definitions", [1, 8])
def test_a_recursive_schema_stays_small_in_the_prompt(family, name, definitions):
    links = {f"link{number}": {"$ref": f"#/$defs/node{number % definitions}"} for number in range(8)}
    offered = tool("f", tree={"$ref": "#/$defs/node0"})
    nodes = {f"node{number}": {"type": "object", "properties": links} for number in range(definitions)}
    offered["function"]["parameters"]["$defs"] = json.loads(json.dumps(nodes))
    tokenizer = family(name)[1]
    prompt = tokenizer.decode(chat_tokens(tokenizer, [{"role": "user", "content": "Go."}], tools=[offered]))
    assert 1 <= prompt.count("link7") <= 10
    matcher_for(tokenizer, tools=strict_tool(offered["function"]["parameters"]))
