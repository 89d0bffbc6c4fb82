"""The one declaration of each sampling option.

The keywords of the Python API, their checks, the command's flags and the server's request fields all come from
`SamplingOptions`. This module does not import MLX, so that `mlx-spec --help` can use it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, get_args, get_type_hints

from mlx_spec.engine.checks import real_number, whole_number


@dataclass(frozen=True)
class Declared:
    """What there is to say about an option besides its type.

    Attributes:
        help: One sentence for the command's help.
        low: The least value that is allowed.
        high: The greatest value that is allowed.
        flag: The command's flag for the option, if it has one.
    """

    help: str
    low: float = -math.inf
    high: float = math.inf
    flag: str | None = None


class SamplingOptions(TypedDict, total=False):
    """The keywords that decide how a token is sampled. Without any, decoding is greedy."""

    temperature: Annotated[float, Declared("The sampling temperature. 0 is greedy decoding.", low=0, flag="--temp")]
    top_p: Annotated[
        float, Declared("Keep the likeliest tokens that add up to this probability.", low=0, high=1, flag="--top-p")
    ]
    top_k: Annotated[int, Declared("Keep this many of the likeliest tokens. 0 keeps all.", low=0, flag="--top-k")]
    min_p: Annotated[
        float,
        Declared("Keep the tokens with at least this share of the best probability.", low=0, high=1, flag="--min-p"),
    ]
    seed: Annotated[int | None, Declared("The random seed. The same seed gives the same text.", flag="--seed")]
    repetition_penalty: Annotated[
        float | None, Declared("Above 1, recent tokens become less likely.", 0, 100, flag="--repetition-penalty")
    ]
    repetition_context_size: Annotated[int, Declared("How many recent tokens the repetition penalty sees.", low=0)]
    presence_penalty: Annotated[float | None, Declared("Subtract this from each recent token's logit.", -100, 100)]
    presence_context_size: Annotated[int, Declared("How many recent tokens the presence penalty sees.", low=0)]
    frequency_penalty: Annotated[float | None, Declared("Subtract this for each recent use of a token.", -100, 100)]
    frequency_context_size: Annotated[int, Declared("How many recent tokens the frequency penalty sees.", low=0)]


@dataclass(frozen=True)
class SamplingOption:
    """One entry of `SamplingOptions`, in the form in which programs read it."""

    name: str
    number_type: type[int] | type[float]
    accepts_none: bool
    declared: Declared

    def check(self, value: object, subject: str | None = None) -> float:
        """Return `value` as a plain number, or raise an `ArgumentError` that starts with `subject` or the name."""
        check = whole_number if self.number_type is int else real_number
        return check(subject or self.name, value, self.declared.low, self.declared.high)


def _read_declarations() -> dict[str, SamplingOption]:
    options = {}
    for name, hint in get_type_hints(SamplingOptions, include_extras=True).items():
        value_type, declared = get_args(hint)
        alternatives = get_args(value_type) or (value_type,)
        options[name] = SamplingOption(name, alternatives[0], type(None) in alternatives, declared)
    return options


SAMPLING_OPTIONS = _read_declarations()


def checked_values(options: Mapping[str, object], *names: str) -> dict[str, Any]:
    """Check the sampling options `names`, and return those that `options` sets, as keyword arguments."""
    values = {}
    for name in names:
        option = SAMPLING_OPTIONS[name]
        if name not in options:
            continue
        if options[name] is None and option.accepts_none:
            continue
        values[name] = option.check(options[name])
    return values
