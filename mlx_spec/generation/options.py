"""The keywords that the generation functions share."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal

from mlx_spec.engine.protocols import PromptCache
from mlx_spec.engine.sampling_options import SamplingOptions
from mlx_spec.engine.settings import LogitsProcessor, SamplerFunction, TreeSize
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.tools import ToolChoice, ToolSchema
from mlx_spec.model import Model


class GenerationOptions(SamplingOptions, total=False):
    """The keywords of `generate`, `stream_generate` and the others. `stream_generate` describes them."""

    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | type | None
    tools: list[ToolSchema] | None
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool | None
    prediction: str | None
    tree_size: TreeSize
    acceptance: Literal["exact", "rejection"]
    kv_budget: int | None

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


def check_keywords(options: GenerationOptions) -> None:
    """Refuse a keyword that does not exist, and suggest the closest one that does."""
    known = GenerationOptions.__annotations__
    for name in options:
        if name in known:
            continue
        closest = get_close_matches(name, known, n=1, cutoff=0.5)
        advice = f"Did you mean {closest[0]}?" if closest else "See help(mlx_spec.stream_generate)."
        raise ArgumentError(f"There is no keyword {name!r}. {advice}")
