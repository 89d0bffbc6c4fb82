"""`mlx-spec generate`."""

import json
import sys
from typing import Annotated

from typer import Option

from mlx_spec.cli import options
from mlx_spec.cli.terminal import describe, note, print_reply
from mlx_spec.errors import ArgumentError


def generate(
    prompt: Annotated[str, Option("--prompt", "-p", help="The user's message; - reads it from standard input.")],
    system_prompt: options.SystemPrompt = None,
    max_tokens: options.MaxTokens = 256,
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. May be repeated.")] = None,
    ignore_chat_template: Annotated[
        bool, Option("--ignore-chat-template", help="Continue the prompt as it is.")
    ] = False,
    as_json: options.Json = False,
    model: options.Model = None,
    revision: options.Revision = None,
    bits: options.Bits = None,
    backend: options.Backend = "auto",
    precise: options.Precise = False,
    trust_remote_code: options.TrustRemoteCode = False,
    drafter: options.Drafter = "auto",
    weaver: options.Weaver = "auto",
    lookup: options.Lookup = True,
    tree_size: options.TreeSize = "auto",
    temp: options.Temp = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    seed: options.Seed = None,
) -> None:
    """Answer one prompt."""
    flags = dict(locals())
    from mlx_spec.chat.template import check_text, prompt_tokens, user_turn

    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not check_text(prompt).strip():
        raise ArgumentError("The prompt is empty. Give -p some text.")
    if ignore_chat_template and system_prompt:
        raise ArgumentError("--system-prompt needs the chat template. Leave out one of the two flags.")
    settings = options.reply_options(flags)
    loaded, tokenizer = options.load_model(flags)
    from mlx_spec.generating import stream_generate

    tokens = prompt if ignore_chat_template else prompt_tokens(tokenizer, user_turn(prompt, system_prompt))
    responses = stream_generate(loaded, tokenizer, tokens, **settings)
    if not as_json:
        note(f"{print_reply(responses).summary()}; {describe(loaded)}")
        return
    text, ids = "", []
    for last in responses:
        text += last.text
        ids.append(last.token)
    result = {
        "text": text,
        "tokens": ids,
        **{name: getattr(last, name) for name in ("finish_reason", "prompt_tokens", "generation_tps")},
        "passes": last.stats.passes,
        "tokens_per_pass": last.stats.tokens_per_pass,
        "model": loaded.name,
        **{name: getattr(loaded, name) for name in ("drafter", "weaver", "backend")},
    }
    print(json.dumps(result))
