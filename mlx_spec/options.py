"""The keywords that the generation functions share, how defaults are layered under them, and their checked form."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from types import UnionType
from typing import Any, Literal, NamedTuple, cast

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.engine.cache import PromptCache
from mlx_spec.engine.ngrams.cache import NgramCache
from mlx_spec.engine.protocols import Drafter
from mlx_spec.engine.sampling_options import SamplingOptions
from mlx_spec.engine.settings import LogitsProcessor, SamplerFunction, SequenceSettings, TreeSize
from mlx_spec.engine.tree_size.policy import PolicyHistory
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.formats.thinking import SWITCHES, is_thinking, requested_thinking
from mlx_spec.formats.tools import JsonSchema, ToolChoice, ToolSchema, ToolSet
from mlx_spec.model import Model
from mlx_spec.zoo.cards import RecommendedSampling

Layer = Mapping[str, object] | RecommendedSampling  # some keywords, which those of a later layer override

TEMPLATE_KEYWORDS = ("enable_thinking", "reasoning_effort", "chat_template_args")
# Other libraries have these keywords for what ours do.
OTHER_NAMES = {
    "max_tokens": ("max_new_tokens", "max_length", "max_completion_tokens", "num_predict", "n_predict"),
    "temperature": ("temp", "do_sample"),
    "stop": ("stop_sequences", "stop_strings", "stop_words"),
    "seed": ("random_seed",),
    "repetition_penalty": ("repeat_penalty",),
    "json_schema": ("schema", "response_format", "format", "guided_json"),
    "thinking_budget": ("budget_tokens", "thinking_token_budget", "reasoning_budget"),
    "enable_thinking": ("think", "thinking"),
    "chat_template_args": ("chat_template_kwargs", "chat_template_config"),
}
NEVER_SUGGESTED = ("stream", "input_embeddings")


class GenerationOptions(SamplingOptions, total=False):
    """The keywords of `generate`, `stream_generate` and the others. `stream_generate` describes them."""

    sampling_rules: Literal["mlx-lm", "vllm"]
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | type | UnionType | None
    tools: Sequence[ToolSchema | Callable[..., object]] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None
    prediction: str | None
    tree_size: TreeSize
    acceptance: Literal["exact", "rejection"]
    kv_budget: int | None
    max_image_tokens: int | None
    thinking_budget: int | None

    # These go to the chat template, so they need messages.
    enable_thinking: bool | None
    reasoning_effort: str | None
    chat_template_args: dict[str, Any] | None

    # The rest are mlx-lm's.
    sampler: SamplerFunction | None
    logits_processors: Sequence[LogitsProcessor] | None
    prompt_cache: PromptCache | None
    prefill_step_size: int
    prompt_progress_callback: Callable[[int, int], None] | None
    kv_bits: int | None
    kv_group_size: int
    quantized_kv_start: int
    draft_model: Model | None
    num_draft_tokens: int | None
    max_kv_size: int | None
    input_embeddings: None  # This is refused.
    stream: object  # This is ignored, because all our work is on one stream.


class ChatOptions(GenerationOptions, total=False):
    """The keywords of a turn: those of `stream_generate`, with `max_tokens` among them.

    Without `max_tokens`, a reply runs until it ends, loops or fills the context.
    """

    max_tokens: int | None


class LineLimits(NamedTuple):
    """The lines at which an editor wants a reply to end. Either limit is off if it is 0.

    Attributes:
        indent: The reply ends before a line, other than its first, that starts with fewer spaces and tabs than this.
        seconds: It ends with the line that is being written so long after its first token.
    """

    indent: int
    seconds: float


class CallersCache(NamedTuple):
    """A caller's `prompt_cache`. It starts with the target's `layers`. As in mlx-lm, a draft model's may follow."""

    whole: PromptCache
    layers: PromptCache
    length: int


@dataclass(frozen=True)
class ResolvedOptions:
    """The checked options of one request to `model`. Nothing below `resolve` reads a keyword.

    Attributes:
        settings: The engine's part, without what depends on the prompt.
        drafter: The model's own drafter or the `draft_model`, if there is one.
        policy_history: The timings from which the tree sizes are chosen, or None if the size is fixed.
        penalizes_reply_only: Whether the presence and frequency penalties leave out the prompt.
        stops_loops: Whether a reply that loops is cut. It is, if `max_tokens` was not given.
        only_prefills: Whether the request ends with its prefill, in one response that has no text and counts no token.
        salt: A request shares caches only with those that have the same one.
        answer_type: The `json_schema` as it was given, which may be a type.
        schema: The same, in the form that a grammar needs.
        variables: The chat template's variables, apart from the tools.
        template_keyword: One of the keywords that only messages can have, if any was given.
    """

    model: Model
    tokenizer: TokenizerWrapper
    settings: SequenceSettings
    drafter: Drafter | None = None
    policy_history: PolicyHistory | None = None
    penalizes_reply_only: bool = False
    stops_loops: bool = False
    only_prefills: bool = False
    salt: bytes = b""
    thinking_budget: int | None = None
    stop_strings: Sequence[str] = ()
    max_image_tokens: int | None = None
    answer_type: object = None
    schema: JsonSchema | None = None
    tools: ToolSet | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    template_keyword: str | None = None
    prompt_cache: CallersCache | None = None
    report_progress: Callable[[int, int], None] | None = None

    @property
    def cached_positions(self) -> int:
        """The number of positions before the prompt."""
        return 0 if self.prompt_cache is None else self.prompt_cache.length

    @property
    def holds_calls(self) -> bool:
        """Whether the reply's tool calls need constrained decoding."""
        return self.tools is not None and (self.tools.is_required or self.tools.has_strict or self.schema is not None)

    def with_salt(self, salt: str) -> "ResolvedOptions":
        """Return the options of a request that is kept apart from others. It gets an empty n-gram cache of its own."""
        settings = self.settings if self.settings.ngrams is None else replace(self.settings, ngrams=NgramCache())
        return replace(self, settings=settings, salt=hashlib.sha256(salt.encode()).digest())


def merge(tokenizer: TokenizerWrapper, *layers: Layer) -> ChatOptions:
    """Return the keywords of all layers, with all the template's variables that they set in `chat_template_args`.

    A model's recommended sampling depends on whether those variables let it think.
    """
    variables: dict[str, Any] = {}
    for layer in layers:
        own = _template_variables(tokenizer, layer) if isinstance(layer, Mapping) else {}
        if requested_thinking(own) is not None:  # An earlier layer may have given the switch its other name.
            variables = {name: value for name, value in variables.items() if name not in SWITCHES}
        variables |= own
    keywords: dict[str, object] = {}
    for layer in layers:
        keywords.update(layer if isinstance(layer, Mapping) else layer.for_mode(is_thinking(tokenizer, variables)))
    if variables:
        keywords["chat_template_args"] = variables
    check_keywords(keywords)
    return cast(ChatOptions, keywords)


def _template_variables(tokenizer: TokenizerWrapper, layer: Mapping[str, Any]) -> dict[str, Any]:
    variables = layer.get("chat_template_args") or {}
    if not isinstance(variables, Mapping):
        raise ArgumentError(f"chat_template_args must be a dict, not {type(variables).__name__}.")
    variables = dict(variables)
    effort = layer.get("reasoning_effort")
    if effort is not None:
        if not isinstance(effort, str):
            raise ArgumentError(f"reasoning_effort must be a word such as 'none', 'low' or 'high', not {effort!r}.")
        if template_profile(tokenizer).efforts:
            variables["reasoning_effort"] = effort
        if effort == "none":
            variables["enable_thinking"] = False
    if layer.get("enable_thinking") is not None:
        variables["enable_thinking"] = layer["enable_thinking"]
    return variables


def check_keywords(names: Iterable[str]) -> None:
    """Refuse a keyword that does not exist, and suggest the closest one that does."""
    for name in names:
        if name in ("image", "images"):  # These are mlx-vlm's and Ollama's.
            raise ArgumentError(
                f'There is no keyword {name!r}. Give a message the part {{"type": "image", "path": ...}}.'
            )
        if name not in ChatOptions.__annotations__:
            closest = closest_keyword(name, ChatOptions.__annotations__)
            advice = f"Did you mean {closest}?" if closest else "See help(mlx_spec.stream_generate)."
            raise ArgumentError(f"There is no keyword {name!r}. {advice}")


def closest_keyword(name: str, keywords: Iterable[str]) -> str | None:
    """Return the keyword that `name` most likely stands for, or None if none is close."""
    keyword_of = {
        spelling: keyword
        for keyword in keywords
        for spelling in (keyword, *OTHER_NAMES.get(keyword, ()))
        if keyword not in NEVER_SUGGESTED
    }
    closest = get_close_matches(name.lower(), keyword_of, n=1, cutoff=0.75)
    return keyword_of[closest[0]] if closest else None
