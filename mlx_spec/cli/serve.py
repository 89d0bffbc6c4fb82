"""`mlx-spec serve`."""

import logging
import re
from typing import Annotated, Any

from typer import Option

from mlx_spec.cli import flags as options
from mlx_spec.cli.loading import load_model, starting, warn_if_thinking_is_fixed
from mlx_spec.cli.terminal import describe, note, raise_on_interrupt
from mlx_spec.errors import ArgumentError, MlxSpecError

ACCESS, LOAD = "Access", "Load"


@options.taking(options.MODEL, options.DRAFTER, options.REPLY)
def serve(
    host: Annotated[str, Option(help="The address to listen on.", rich_help_panel=ACCESS)] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.", rich_help_panel=ACCESS)] = 8080,
    api_key: Annotated[str | None, Option(help="Require this bearer token.", rich_help_panel=ACCESS)] = None,
    allowed_origins: Annotated[
        str, Option(help="Web pages that may call it, separated by commas.", rich_help_panel=ACCESS)
    ] = "",
    allowed_hosts: Annotated[str, Option(help="Further names that it answers to.", rich_help_panel=ACCESS)] = "",
    decode_concurrency: Annotated[int, Option(min=1, help="Replies that share a round.", rich_help_panel=LOAD)] = 32,
    prompt_concurrency: Annotated[int, Option(min=1, help="Prompts being read at once.", rich_help_panel=LOAD)] = 8,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait besides.", rich_help_panel=LOAD)] = 64,
    prompt_cache_size: Annotated[int, Option(min=0, help="Prompts kept for reuse.", rich_help_panel=LOAD)] = 10,
    prompt_cache_bytes: Annotated[
        str | None,
        Option(help="Their memory, such as 4GB.", show_default="an eighth of the machine's", rich_help_panel=LOAD),
    ] = None,
    max_tokens: Annotated[int, Option(help="The longest reply, if a request does not say; -1 for no limit.")] = -1,
    chat_template: Annotated[str | None, Option(help="A Jinja template in place of the model's.")] = None,
    log_level: Annotated[str, Option(help="DEBUG, INFO, WARNING, ERROR or CRITICAL.")] = "INFO",
    **flags: Any,
) -> None:
    """Serve a model over OpenAI's protocol."""
    try:
        with starting(flags):
            from mlx_spec.server.app import make_app
            from mlx_spec.server.guard import Access
            from mlx_spec.server.listening import listen, run_server
    except ModuleNotFoundError as error:
        advice = "Install mlx-spec again with its serve extra, as the README shows"
        raise MlxSpecError(f"The server needs {error.name}. {advice}.") from error
    from mlx_spec.generation.prefix_cache import PrefixCache
    from mlx_spec.server.service import Service
    from mlx_spec.server.worker import Worker
    from mlx_spec.zoo.sampling import recommended_sampling

    if log_level.upper() not in logging.getLevelNamesMapping():
        raise ArgumentError(f"--log-level must be DEBUG, INFO, WARNING, ERROR or CRITICAL, not {log_level!r}.")
    if api_key is not None and not api_key.strip():
        raise ArgumentError("--api-key is empty. Give a key, or leave the flag out.")
    defaults, variables = options.reply_options(flags, max_tokens), options.template_variables(flags)
    prefixes = PrefixCache(prompt_cache_size, parse_bytes(prompt_cache_bytes))
    with listen(host, port) as socket:
        access = Access.of(socket, host, api_key, allowed_origins, allowed_hosts)
        if not access.is_local and api_key is None:
            note(f"Anyone who can reach {host} can use this server. Add --api-key to prevent that.", "yellow")
        model, tokenizer = load_model(flags, variables or None)  # without any, each request chooses whether to think
        if chat_template:
            tokenizer.chat_template, tokenizer.has_chat_template = chat_template, True
        warn_if_thinking_is_fixed(flags, model.name, tokenizer)
        worker = Worker(model, prefixes, decode_concurrency, prompt_concurrency, max_queue)
        service = Service(model, tokenizer, worker, recommended_sampling(model.name, model.folder), defaults, variables)
        address = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}/v1"
        raise_on_interrupt()
        run_server(
            make_app(service, access),
            socket,
            worker,
            log_level,
            lambda: note(f"{describe(model)}, at {address}", "none"),
        )


def parse_bytes(text: str | None) -> int:
    from mlx_spec.zoo.machine import memory_bytes

    if text is None:
        return memory_bytes() // 8
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", text.strip().upper())) is None:
        raise ArgumentError(f"--prompt-cache-bytes must be a size such as 500MB or 4GB, not {text!r}.")
    return int(float(match[1]) * 1000 ** " KMG".index(match[2] or " "))
