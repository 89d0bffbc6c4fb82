"""The `mlx-spec chat` command, which loads a model and hands it to the chat's loop in `repl.py`."""

from typing import TYPE_CHECKING, cast

from mlx_spec.cli.flag_groups import expand_flag_groups
from mlx_spec.cli.flags import (
    DrafterFlags,
    GenerationFlags,
    MaxTokensFlag,
    ModelFlags,
    SystemPromptFlag,
    TraceFlags,
    token_limit,
)
from mlx_spec.cli.terminal import import_spinner
from mlx_spec.engine.sampling_options import SamplingOptions

if TYPE_CHECKING:
    from mlx_spec.chat.turns import ChatOptions


@expand_flag_groups
def chat(
    *,
    system_prompt: SystemPromptFlag = None,
    max_tokens: MaxTokensFlag = None,
    model_flags: ModelFlags,
    drafter_flags: DrafterFlags,
    generation_flags: GenerationFlags,
    trace_flags: TraceFlags,
) -> None:
    """Talk with a model."""
    variables = generation_flags.template_variables()
    tokenizer_config = generation_flags.tokenizer_config()
    with import_spinner(model_flags.model):
        from mlx_spec.chat.thinking import is_thinking
        from mlx_spec.cli.loading import load_on_all_ranks, load_options, warn_if_thinking_is_fixed
        from mlx_spec.cli.repl import Repl
        from mlx_spec.generation.request import Request
        from mlx_spec.zoo.sampling import recommended_sampling

    from_flags = generation_flags.options()
    limit = token_limit(max_tokens)
    with load_on_all_ranks(load_options(model_flags, drafter_flags, variables, tokenizer_config)) as (model, tokenizer):
        warn_if_thinking_is_fixed(generation_flags, model, tokenizer)
        # Making a request checks its options, so a bad flag is refused before the user types anything.
        Request(model, tokenizer, prompt=[0], options=from_flags)
        recommended = recommended_sampling(model.name, model.folder).for_mode(is_thinking(tokenizer, variables))
        options: ChatOptions = {
            **cast(SamplingOptions, recommended),
            **from_flags,
            "max_tokens": limit,
            "chat_template_args": variables,
        }
        Repl(model, tokenizer, system_prompt, options, trace_flags, max_tokens).run()
