"""The `mlx-spec serve` command, which puts the server together from its flags and runs it."""

import logging
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import BadParameter, Option

from mlx_spec.cli.flags.groups import expand_flag_groups
from mlx_spec.cli.flags.shared import DrafterFlags, GenerationFlags, ModelArgument, ModelFlags, token_limit
from mlx_spec.cli.output.terminal import import_spinner, note, raise_on_interrupt
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.user_input import read_text, user_path

API_KEY_VARIABLE = "MLX_SPEC_API_KEY"


def _parse_size(text: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise BadParameter(f"{text!r} is not a size such as 500MB or 4GB") from None


_access_flag = partial(Option, rich_help_panel="Access")
_load_flag = partial(Option, rich_help_panel="Load")
_size_flag = partial(_load_flag, parser=_parse_size, metavar="<size>")


@dataclass(frozen=True)
class AccessFlags:
    """The flags that say where the server listens, and who may use it."""

    host: Annotated[str, _access_flag(help="Listen on this address.")] = "127.0.0.1"
    port: Annotated[int, _access_flag(min=0, max=65535, help="Listen on this port. 0 takes any free port.")] = 8080
    api_key: Annotated[
        str | None,
        _access_flag(
            envvar=API_KEY_VARIABLE,
            help="Require clients to send this API key. Other users can read a flag, so prefer the variable or a file.",
        ),
    ] = None
    api_key_file: Annotated[Path | None, _access_flag(help="Require the API key that is in this file.")] = None
    allowed_origins: Annotated[
        str,
        _access_flag(
            help="Let pages from these origins call the server, besides localhost. Separate them with commas."
        ),
    ] = ""
    allowed_hosts: Annotated[
        str, _access_flag(help="Also answer requests that are sent to these host names. Separate them with commas.")
    ] = ""

    def key(self) -> str | None:
        """Return the API key. A file overrides the flag and the variable."""
        if self.api_key_file is not None:
            path = user_path(self.api_key_file)
            words = read_text(path, "the API key").split()
            if len(words) != 1:
                raise ArgumentError(f"{path} must hold the API key, and nothing else.")
            return words[0]
        # Typer takes an empty variable for one that is not set, which would leave the server open.
        key = os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not key.strip():
            raise ArgumentError(f"--api-key or {API_KEY_VARIABLE} is empty. Give a key, or leave it out.")
        return key


@dataclass(frozen=True)
class CapacityFlags:
    """The flags that bound how much work and memory the server takes on."""

    decode_concurrency: Annotated[int, _load_flag(min=1, help="Run at most this many requests at once.")] = 32
    prompt_concurrency: Annotated[int, _load_flag(min=1, help="Prefill at most this many prompts at once.")] = 8
    max_queue: Annotated[
        int, _load_flag(min=0, help="Let this many more requests wait for their turn, and refuse the rest.")
    ] = 64
    prompt_cache_size: Annotated[
        int, _load_flag(min=0, help="Keep at most this many earlier prompts of each model in the prefix cache.")
    ] = 10
    prompt_cache_bytes: Annotated[
        int | None,
        _size_flag(
            help="Let the prefix cache use at most this much memory, such as 4GB.",
            show_default="an eighth of the machine's",
        ),
    ] = None
    kv_cache_bytes: Annotated[
        int | None,
        _size_flag(
            help="Let the running requests use at most this much memory. Further ones wait.",
            show_default="what the models and the prefix cache leave",
        ),
    ] = None
    weight_bytes: Annotated[
        int | None,
        _size_flag(
            help="Let the loaded models use at most this much memory together. One model may always be loaded.",
            show_default="about half of the machine's",
        ),
    ] = None
    idle_minutes: Annotated[
        float, _load_flag(help="Unload a model that has had no request for this long. -1 never does.")
    ] = 30
    prompt_cache_dir: Annotated[
        Path | None,
        _load_flag(help="Keep the prompts that leave the prefix cache in this folder, where they survive a restart."),
    ] = None
    disk_cache_bytes: Annotated[
        int, _size_flag(help="Let the files in --prompt-cache-dir take at most this much space.", show_default="10GB")
    ] = 10**10


@expand_flag_groups
def serve(
    *,
    name: ModelArgument = None,
    access_flags: AccessFlags,
    capacity: CapacityFlags,
    max_tokens: Annotated[
        int | None,
        Option(
            help="Cut a reply after this many tokens, unless its request sets a limit. -1 sets no limit.",
            show_default="until it ends or loops",
        ),
    ] = None,
    log_level: Annotated[
        str, Option(help="Log messages of this level and above: DEBUG, INFO, WARNING, ERROR or CRITICAL.")
    ] = "INFO",
    model_flags: ModelFlags,
    drafter_flags: DrafterFlags,
    generation_flags: GenerationFlags,
) -> None:
    """Serve your models over OpenAI's and Anthropic's HTTP APIs."""
    model_flags = model_flags.with_name(name)
    try:
        with import_spinner(model_flags.model):
            from mlx_spec.cli.loading import (
                describe_model,
                load_model,
                load_options,
                note_speed_hint,
                warn_if_thinking_is_fixed,
            )
            from mlx_spec.files import check_writable
            from mlx_spec.prefix.cache import default_prefix_cache_bytes
            from mlx_spec.server.app import make_app
            from mlx_spec.server.guard import Access
            from mlx_spec.server.listening import listen, run_server, start_logging
            from mlx_spec.server.models import Capacity, ServedModels
    except ModuleNotFoundError as error:
        advice = "Run `pip install fastapi uvicorn` in mlx-spec's environment"
        raise MlxSpecError(f"The server needs {error.name}. {advice}.") from error

    host = access_flags.host
    api_key = access_flags.key()
    if log_level.upper() not in logging.getLevelNamesMapping():
        raise ArgumentError(f"--log-level must be DEBUG, INFO, WARNING, ERROR or CRITICAL, not {log_level!r}.")
    defaults = {**generation_flags.options(), "max_tokens": token_limit(max_tokens)}
    variables = generation_flags.template_variables()
    tokenizer_config = generation_flags.tokenizer_config()
    cache_bytes = default_prefix_cache_bytes() if capacity.prompt_cache_bytes is None else capacity.prompt_cache_bytes
    store_folder = None if capacity.prompt_cache_dir is None else user_path(capacity.prompt_cache_dir)
    if store_folder is not None:
        check_writable(store_folder, is_private=True)
    if math.isnan(capacity.idle_minutes):
        raise ArgumentError("--idle-minutes must be a number.")
    limits = Capacity(
        max_running=capacity.decode_concurrency,
        max_prefilling=capacity.prompt_concurrency,
        max_waiting=capacity.max_queue,
        prefix_entries=capacity.prompt_cache_size,
        prefix_bytes=cache_bytes,
        kv_bytes=capacity.kv_cache_bytes,
        weight_bytes=capacity.weight_bytes,
        store_folder=store_folder,
        store_bytes=capacity.disk_cache_bytes,
        idle_seconds=60 * capacity.idle_minutes,
    )

    with listen(host, access_flags.port) as socket:
        access = Access(socket, host, api_key, access_flags.allowed_origins, access_flags.allowed_hosts)
        if not access.is_local and api_key is None:
            note(f"Anyone who can reach {host} can use this server. Set {API_KEY_VARIABLE} to prevent that.", "yellow")

        # If no flag sets a variable, each request chooses whether to think, so the variables are not known yet.
        known_variables = variables if variables else None
        options = load_options(
            model_flags, drafter_flags, known_variables, tokenizer_config, learn=generation_flags.learn
        )
        model, tokenizer = load_model(options)
        warn_if_thinking_is_fixed(generation_flags.think, model, tokenizer)

        start_logging(log_level)
        models = ServedModels(limits, defaults, variables)
        models.set_default(model, tokenizer, options)
        note_speed_hint(model, options)
        description = f"{describe_model(model)}, at {_base_url(host, port=socket.getsockname()[1])}"
        del model, tokenizer  # Only the pool holds them now, so it can free them.

        raise_on_interrupt()
        run_server(make_app(models, access), socket, models, log_level, partial(note, description, "none", wraps=False))


def _base_url(host: str, port: int) -> str:
    if ":" in host:  # A URL has an IPv6 address in brackets.
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"
