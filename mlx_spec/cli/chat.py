"""`mlx-spec chat`."""

from typing import Any

from mlx_spec.cli import options


@options.taking(options.MODEL, options.DRAFTER, options.REPLY, options.TRACE)
def chat(system_prompt: options.SystemPrompt = None, max_tokens: options.MaxTokens = 2048, **flags: Any) -> None:
    """Talk with a model."""
    settings = {**options.reply_options(flags, max_tokens), "chat_template_args": options.template_variables(flags)}
    with options.model_on_all_ranks(flags) as (model, tokenizer):
        from mlx_spec.cli.talk import Talk

        Talk(model, tokenizer, system_prompt, settings, flags).run()
