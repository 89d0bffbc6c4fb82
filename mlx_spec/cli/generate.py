"""The `mlx-spec generate` command, which answers one prompt."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlx_spec.cli.flag_groups import expand_flag_groups
from mlx_spec.cli.flags import (
    DrafterFlags,
    GenerationFlags,
    JsonFlag,
    MaxTokensFlag,
    ModelFlags,
    SystemPromptFlag,
    TraceFlags,
    parse_json_object,
    token_limit,
)
from mlx_spec.cli.terminal import decode_input, describe_model, import_spinner, note
from mlx_spec.errors import ArgumentError

if TYPE_CHECKING:
    from mlx_spec.generation.response import GenerationResponse
    from mlx_spec.model import Model


@expand_flag_groups
def generate(
    *,
    prompt: Annotated[str, Option("--prompt", "-p", help="Answer this message. Give - to take it from stdin.")],
    system_prompt: SystemPromptFlag = None,
    max_tokens: MaxTokensFlag = None,
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. May be repeated.")] = None,
    json_schema: Annotated[
        str | None, Option(help="Make the answer follow this JSON schema, or the schema in this file.")
    ] = None,
    ignore_chat_template: Annotated[
        bool, Option("--ignore-chat-template", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    as_json: JsonFlag = False,
    model_flags: ModelFlags,
    drafter_flags: DrafterFlags,
    generation_flags: GenerationFlags,
    trace_flags: TraceFlags,
) -> None:
    """Answer one prompt."""
    prompt = _prompt_text(prompt)
    if ignore_chat_template:
        _refuse_template_flags(system_prompt, generation_flags)
    if stop is not None and "" in stop:
        raise ArgumentError("--stop is empty. Give it some text.")
    if as_json and trace_flags.is_tracing:
        raise ArgumentError("--json prints no text to trace. Leave out one of the two flags.")
    variables = generation_flags.template_variables(think_by_default=False)
    tokenizer_config = generation_flags.tokenizer_config()

    with import_spinner(model_flags.model):
        from mlx_spec.chat.turns import ChatOptions, TurnPrompt
        from mlx_spec.cli.display import PrefillBar, choose_display, show_reply
        from mlx_spec.cli.ending import ReplyMonitor
        from mlx_spec.cli.loading import load_on_all_ranks, load_options, warn_if_thinking_is_fixed
        from mlx_spec.generation.chat_template import user_turn
        from mlx_spec.generation.request import Request
        from mlx_spec.generation.scheduler import run_alone

    options = generation_flags.options()
    options["stop"] = stop
    limit = token_limit(max_tokens)
    if json_schema is not None:
        options["json_schema"] = parse_json_object("--json-schema", json_schema)

    with load_on_all_ranks(load_options(model_flags, drafter_flags, variables, tokenizer_config)) as (model, tokenizer):
        warn_if_thinking_is_fixed(generation_flags, model, tokenizer)
        monitor = ReplyMonitor(max_tokens, is_chat=False)
        with PrefillBar(model.name) as bar:
            options["prompt_progress_callback"] = bar
            if ignore_chat_template:
                request = Request(model, tokenizer, prompt, limit, options, continues_prompt=True)
            else:
                chat_options: ChatOptions = {**options, "max_tokens": limit, "chat_template_args": variables}
                turn_prompt = TurnPrompt.of(tokenizer, user_turn(prompt, system_prompt), chat_options)
                request = turn_prompt.request(model, chat_options)
            responses = monitor.follow(run_alone(request))
            if as_json:
                print(json.dumps(_json_result(model, responses)))
            else:
                display = choose_display(tokenizer, trace_flags, is_chat=False, is_raw=ignore_chat_template)
                last = show_reply(responses, display)
                if last is not None:
                    note(f"{last.summary()}; {describe_model(model)}")
        # A script that has set the limit itself reads `finish_reason`, and needs no explanation.
        if not (as_json and monitor.reached_max_tokens):
            monitor.explain_if_cut()


def _prompt_text(prompt: str) -> str:
    """Return the checked text of --prompt, which comes from stdin if the flag is "-"."""
    from mlx_spec.generation.chat_template import check_text

    if prompt == "-":
        prompt = decode_input(sys.stdin.buffer.read())
    if not check_text(prompt).strip():
        raise ArgumentError("The prompt is empty. Give -p some text.")
    return prompt


def _refuse_template_flags(system_prompt: str | None, flags: GenerationFlags) -> None:
    """Refuse the flags that would have no effect without the chat template."""
    advice = "Leave out that flag or --ignore-chat-template."
    if system_prompt:
        raise ArgumentError(f"--system-prompt needs the chat template. {advice}")
    if flags.chat_template:
        raise ArgumentError("--chat-template contradicts --ignore-chat-template. Leave out one of them.")
    if flags.chat_template_args:
        raise ArgumentError(f"--chat-template-args needs the chat template. {advice}")
    if flags.think is not None:
        raise ArgumentError(f"{flags.think_flag} needs the chat template. {advice}")


def _json_result(model: "Model", responses: Iterable["GenerationResponse"]) -> dict[str, object]:
    """Run the reply to its end, and return the object that --json prints."""
    text = ""
    answer = ""
    reasoning = ""
    tokens = []
    # The responses are not collected in a list, because each of them keeps its pass's logits alive.
    for response in responses:
        text += response.text
        answer += response.answer
        reasoning += response.reasoning
        tokens.append(response.token)
    return {
        "text": text,
        "answer": answer,
        "reasoning": reasoning,
        "tokens": tokens,
        "finish_reason": response.finish_reason,
        "prompt_tokens": response.prompt_tokens,
        "generation_tps": response.generation_tps,
        "passes": response.stats.passes,
        "tokens_per_pass": response.stats.tokens_per_pass,
        "model": model.name,
        "drafter": model.drafter,
        "weaver": model.weaver,
        "backend": model.backend,
    }
