"""Reads Ollama's field `keep_alive`, which says how long a model stays loaded after a request."""

import re
from typing import Annotated

from pydantic import BeforeValidator

UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
TERM = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h)")
DURATION = re.compile(rf"-?(?:{TERM.pattern}){{1,4}}")


def _as_seconds(value: object) -> object:
    if not isinstance(value, str) or re.fullmatch(r"-?[\d.]{1,24}", value):
        return value
    if not DURATION.fullmatch(value):
        raise ValueError('give a number of seconds, or a duration such as "10m" or "1h30m"')
    seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in TERM.findall(value))
    return -seconds if value.startswith("-") else seconds


KeepAlive = Annotated[float, BeforeValidator(_as_seconds)]  # in seconds
