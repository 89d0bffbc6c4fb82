"""`mlx-spec chat`."""

from typing import Any

from mlx_spec.cli import flags as options
from mlx_spec.cli.loading import model_on_all_ranks, starting, warn_if_thinking_is_fixed


@options.taking(options.MODEL, options.DRAFTER, options.REPLY, options.TRACE)
def chat(system_prompt: options.SystemPrompt = None, max_tokens: options.MaxTokens = None, **flags: Any) -> None:
    """Talk with a model."""
    variables = options.template_variables(flags)
    with starting(flags):
        from_flags = options.reply_options(flags, max_tokens)
    with model_on_all_ranks(flags, variables) as (model, tokenizer):
        from mlx_spec.chat.thinking import is_thinking
        from mlx_spec.cli.repl import Repl
        from mlx_spec.zoo.sampling import recommended_sampling

        warn_if_thinking_is_fixed(flags, model.name, tokenizer)
        recommended = recommended_sampling(model.name, model.folder).for_mode(is_thinking(tokenizer, variables))
        settings = {**recommended, **from_flags, "chat_template_args": variables}
        Repl(model, tokenizer, system_prompt, settings, {**flags, "max_tokens": max_tokens}).run()
