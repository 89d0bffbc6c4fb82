"""Regular expressions for the formats of strings, and the means to enforce a pattern that has lookaheads."""

import re

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_DAY})"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_HOUR_AND_MINUTE})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
    + [f"({_GROUP}:){{{count}}}(:|(:{_GROUP}){{1,{7 - count}}})" for count in range(1, 7)]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_BASE64 = "(X{4})*(X{2}==|X{3}=)?"

# llguidance knows these formats, but only within JSON.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_CALENDAR}({_CLOCK})?|{_CLOCK})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# Pydantic and Zod name these formats, and reject a string that does not have them.
OTHER_FORMATS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "base64": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
}

LONGEST_REWRITTEN = 2000  # characters of a pattern
ANYTHING = r"[\s\S]*"
ONE_CHARACTER = r"\[(?:\\.|[^\\\]\[])+\]|\\[dswDSW]|\\[^a-zA-Z0-9]|[^\\.^$*+?()\[\]{}|]"
PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\\\]])*\]|.", re.DOTALL)  # an escape, a class or a character
LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
# Two lookaheads in the middle of a pattern are common: in Zod's duration, and in Pydantic's Decimal with `max_digits`.
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
PYDANTIC_DIGITS = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)REST0*$)")
    .replace("WHOLE", r"(\d{1,2})")
    .replace("LENGTH", r"(\d{1,2})")
    .replace("REST", r"(?:\\d\*\\\.\\d\*|\\d\{0,\d+\}\\\.\\d\{0,(\d+)\})")
)


def decimal_pattern(max_digits: int | None = None, places: int | None = None) -> str:
    """Return the pattern of a decimal number within Pydantic's limits of those names."""

    def number(whole: str, most_places: int | None) -> str:
        return whole if most_places == 0 else rf"{whole}(\.[0-9]{{1,{most_places or ''}}})?"

    if max_digits is None:
        return f"^-?{number('[0-9]+', places)}$"
    options = [number("0", max_digits if places is None else min(places, max_digits))]
    for count in range(1, max_digits - (places or 0) + 1):
        options.append(number(f"[1-9][0-9]{{{count - 1}}}", max_digits - count if places is None else places))
    return f"^-?({'|'.join(options)})$"


def without_lookaheads(pattern: str) -> list[str]:
    """Return patterns such that a string which matches them all matches `pattern`.

    llguidance has no lookaheads, but it can intersect patterns. So those at the start become patterns of their own.
    Any that cannot be rewritten stays, and is refused when the grammar is compiled.
    """
    if len(pattern) > LONGEST_REWRITTEN:
        return [pattern]
    if pattern == ZOD_DURATION:
        return [f"^({STANDARD_FORMATS['duration']})$"]
    if match := PYDANTIC_DIGITS.fullmatch(pattern):
        return [decimal_pattern(int(match[2]) - 1, None if match[3] is None else int(match[3]))]
    patterns = []
    rest = pattern.removeprefix("^")
    while rest.startswith(("(?=", "(?!")) and (end := _group_end(rest)):
        body = rest[3 : end - 1].removeprefix("^")
        if rest[2] == "=":
            patterns.append(f"^(?:{body})" if "|" in body else f"^{body}")
        elif (complement := _complement(body)) is not None:
            patterns.append(f"^(?:{complement})$")
        else:
            return [pattern]
        rest = rest[end:]
    return [*patterns, f"^{rest}"] if patterns else [pattern]


def _group_end(pattern: str) -> int | None:
    """Return the index after the group with which `pattern` starts."""
    depth = 0
    for piece in PIECE.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if depth == 0:
            return piece.end()
    return None


def _complement(pattern: str) -> str | None:
    """Return the expression for whole strings that do not start with a match of `pattern`, if that is a simple one."""
    if match := re.fullmatch(rf"\.\*({ONE_CHARACTER})(\1|\{{2,?\}}|\$)?", pattern):
        one = match[1]
        other = _other_than(one)
        if match[2] == "$":
            return f"(?:{ANYTHING}{other})?"
        return f"(?:{one}?{other})*{one}?" if match[2] else f"{other}*"
    if match := re.fullmatch(rf"({ONE_CHARACTER})([*+])\$", pattern):
        return f"(?:{ANYTHING}{_other_than(match[1])}{ANYTHING}){'?' if match[2] == '+' else ''}"
    if match := re.fullmatch(rf"((?:{ONE_CHARACTER}){{0,32}})(\$?)", pattern):
        characters = re.findall(ONE_CHARACTER, match[1])
        options = [f"{''.join(characters[:n])}(?:{_other_than(one)}{ANYTHING})?" for n, one in enumerate(characters)]
        return "|".join([*options, rf"{match[1]}[\s\S]+"] if match[2] else options) or None
    return None


def _other_than(character: str) -> str:
    if character.startswith("[^"):
        return f"[{character[2:]}".replace("[^", r"[\^", 1)
    return f"[^{character[1:]}" if character.startswith("[") else f"[^{character}]"
