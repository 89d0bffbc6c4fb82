"""The `mlx-spec generate` command, which answers one prompt."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mlx_spec.cli.flags.generate import MlxLmFlags, PromptFlags
from mlx_spec.cli.flags.groups import expand_flag_groups
from mlx_spec.cli.flags.shared import (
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
from mlx_spec.cli.output.terminal import import_spinner, note
from mlx_spec.errors import ArgumentError

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    from mlx_spec.generation.response import GenerationResponse
    from mlx_spec.model import Model


@expand_flag_groups
def generate(
    *,
    prompt_flags: PromptFlags,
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
    mlx_lm_flags: MlxLmFlags,
) -> None:
    """Answer one prompt."""
    is_verbose = mlx_lm_flags.is_verbose()
    if ignore_chat_template:
        _refuse_template_flags(system_prompt, generation_flags, mlx_lm_flags)
    if system_prompt and mlx_lm_flags.prompt_cache_file:
        raise ArgumentError("--prompt-cache-file holds the start of the prompt. Leave out --system-prompt.")
    if stop is not None and "" in stop:
        raise ArgumentError("--stop is empty. Give it some text.")
    if as_json and trace_flags.is_tracing:
        raise ArgumentError("--json prints no text to trace. Leave out one of the two flags.")
    schema = None if json_schema is None else parse_json_object("--json-schema", json_schema)
    tokenizer_config = generation_flags.tokenizer_config()
    content = prompt_flags.content()
    if ignore_chat_template and not isinstance(content, str):
        raise ArgumentError("An image needs the chat template. Leave out the image or --ignore-chat-template.")
    variables = generation_flags.template_variables(think_by_default=False)

    with import_spinner(model_flags.model):
        from mlx_spec.cli.loading import (
            describe_model,
            load_on_all_ranks,
            load_options,
            note_speed_hint,
            warn_if_thinking_is_fixed,
        )
        from mlx_spec.cli.output.display import CUT_STATUS, PrefillBar, ReplyMonitor, choose_display, show_reply
        from mlx_spec.cli.prompt_cache_file import PromptCacheFile, without_opening
        from mlx_spec.generation.request import Request
        from mlx_spec.generation.resolve import resolve
        from mlx_spec.generation.scheduler import run_alone
        from mlx_spec.prompting.chat_template import user_turn
        from mlx_spec.prompting.prompt import prepare

    options: dict[str, object] = {**generation_flags.options(), "stop": stop, "json_schema": schema}
    options["max_tokens"] = token_limit(max_tokens)
    messages = user_turn(content, system_prompt)
    if mlx_lm_flags.prefill_response:
        messages.append({"role": "assistant", "content": mlx_lm_flags.prefill_response})
    if not ignore_chat_template:
        options["chat_template_args"] = variables
    cached = None if mlx_lm_flags.prompt_cache_file is None else PromptCacheFile.read(mlx_lm_flags.prompt_cache_file)
    if cached is not None and model_flags.model is None:
        model_flags = model_flags.with_name(cached.model)
    loading = load_options(model_flags, drafter_flags, variables, tokenizer_config, learn=generation_flags.learn)
    if cached is not None:
        loading = cached.fit_options(loading)
        options["prompt_cache"] = cached.cache

    with load_on_all_ranks(loading) as (model, tokenizer):
        warn_if_thinking_is_fixed(generation_flags.think, model, tokenizer)
        _add_eos_tokens(model, tokenizer, mlx_lm_flags.extra_eos_token or [])
        monitor = ReplyMonitor(max_tokens, is_chat=False)
        with PrefillBar(model.name) as bar:
            resolved = resolve(model, tokenizer, options, {"prompt_progress_callback": bar})
            prompt = prepare(content if ignore_chat_template else messages, resolved, keeps_first_space=True)
            if cached is not None and not ignore_chat_template:
                prompt = without_opening(prompt, resolved)
            responses = monitor.follow(run_alone(Request(prompt, resolved)))
            if as_json:
                print(json.dumps(_json_result(model, responses)))
            else:
                display = choose_display(tokenizer, trace_flags, is_chat=False, is_raw=ignore_chat_template)
                last = show_reply(responses, display)
                if last is not None and is_verbose:
                    note(f"{last.summary()}; {describe_model(model)}")
        # A script that has set the limit itself reads `finish_reason`, and needs no explanation.
        if not (as_json and monitor.reached_max_tokens):
            monitor.explain_if_cut()
        if is_verbose and not as_json:
            note_speed_hint(model, loading)
    if monitor.was_cut_unasked:
        raise Exit(CUT_STATUS)


def _refuse_template_flags(system_prompt: str | None, flags: GenerationFlags, mlx_lm_flags: MlxLmFlags) -> None:
    """Refuse the flags that would have no effect without the chat template."""
    if flags.chat_template:
        raise ArgumentError("--chat-template contradicts --ignore-chat-template. Leave out one of them.")
    is_given = {
        "--system-prompt": bool(system_prompt),
        "--chat-template-args": bool(flags.chat_template_args),
        "--prefill-response": bool(mlx_lm_flags.prefill_response),
        flags.think_flag: flags.think is not None,
    }
    for flag, given in is_given.items():
        if given:
            raise ArgumentError(f"{flag} needs the chat template. Leave out that flag or --ignore-chat-template.")


def _add_eos_tokens(model: "Model", tokenizer: "TokenizerWrapper", tokens: list[str]) -> None:
    for token in tokens:
        is_id = token.isdecimal() and int(token) < model.vocab_size
        if not is_id and token not in tokenizer.get_vocab():
            raise ArgumentError(f"{token!r} is not one token of {model.name}. To end at any text, use --stop.")
        tokenizer.add_eos_token(token)


def _json_result(model: "Model", responses: Iterable["GenerationResponse"]) -> dict[str, object]:
    """Run the reply to its end, and return the object that --json prints."""
    text = ""
    answer = ""
    reasoning = ""
    tokens = []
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
