"""`mlx-spec generate`."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mlx_spec.cli import flags as options
from mlx_spec.cli.loading import model_on_all_ranks, starting, warn_if_thinking_is_fixed
from mlx_spec.cli.terminal import describe, note
from mlx_spec.errors import ArgumentError

if TYPE_CHECKING:
    from mlx_spec.generation.response import GenerationResponse
    from mlx_spec.model import Model


@options.taking(options.MODEL, options.DRAFTER, options.REPLY, options.TRACE)
def generate(
    prompt: Annotated[str, Option("--prompt", "-p", help="The user's message; - reads it from standard input.")],
    system_prompt: options.SystemPrompt = None,
    max_tokens: options.MaxTokens = None,
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. May be repeated.")] = None,
    json_schema: Annotated[str | None, Option(help="A JSON schema for the answer, or a file that holds one.")] = None,
    ignore_chat_template: Annotated[
        bool, Option("--ignore-chat-template", help="Continue the prompt as it is.")
    ] = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Answer one prompt."""
    from mlx_spec.generation.chat_template import check_text, prompt_tokens, user_turn

    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not check_text(prompt).strip():
        raise ArgumentError("The prompt is empty. Give -p some text.")
    if ignore_chat_template and (system_prompt or flags["chat_template_args"]):
        raise ArgumentError("--system-prompt and --chat-template-args need the chat template. Leave out one flag.")
    if ignore_chat_template and flags["think"] is not None:
        raise ArgumentError(f"{options.think_flag(flags)} needs the chat template. Leave out one of the two flags.")
    if "" in (stop or ()):
        raise ArgumentError("--stop is empty. Give it some text.")
    if as_json and (flags["trace"] or flags["trace_trees"]):
        raise ArgumentError("--json prints no text to trace. Leave out one of the two flags.")
    variables = options.template_variables(flags, think_by_default=False)
    with starting(flags):
        settings = options.reply_options(flags, max_tokens)
    if json_schema is not None:
        settings["json_schema"] = options.parse_json_object("--json-schema", json_schema)
    with model_on_all_ranks(flags, variables) as (model, tokenizer):
        from mlx_spec.cli.display import PrefillBar, choose_display, show_reply
        from mlx_spec.cli.ending import Ending
        from mlx_spec.generation.api import stream_generate

        warn_if_thinking_is_fixed(flags, model.name, tokenizer)
        messages = user_turn(prompt, system_prompt)
        tokens = prompt if ignore_chat_template else prompt_tokens(tokenizer, messages, **variables)
        ending = Ending(max_tokens, is_chat=False)
        with PrefillBar(model.name) as bar:
            stream = stream_generate(model, tokenizer, tokens, stop=stop, prompt_progress_callback=bar, **settings)
            responses = ending.follow(stream)
            if as_json:
                print(json.dumps(_as_json(model, responses)))
            elif last := show_reply(responses, choose_display(tokenizer, flags, False, is_raw=ignore_chat_template)):
                note(f"{last.summary()}; {describe(model)}")
        if not (as_json and ending.reached_max_tokens):  # a script that sets the limit reads finish_reason
            ending.explain()


def _as_json(model: "Model", responses: Iterable["GenerationResponse"]) -> dict[str, Any]:
    texts = {"text": "", "answer": "", "reasoning": ""}
    ids = []
    for last in responses:
        for name in texts:
            texts[name] += getattr(last, name)
        ids.append(last.token)
    return {
        **texts,
        "tokens": ids,
        **{name: getattr(last, name) for name in ("finish_reason", "prompt_tokens", "generation_tps")},
        "passes": last.stats.passes,
        "tokens_per_pass": last.stats.tokens_per_pass,
        "model": model.name,
        **{name: getattr(model, name) for name in ("drafter", "weaver", "backend")},
    }
