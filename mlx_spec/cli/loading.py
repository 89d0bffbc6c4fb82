"""Loads the model that the flags name, and tells the user what has been loaded.

This module imports the library, so a command imports it under `import_spinner`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.target import read_target_config, stored_quantization
from mlx_spec.cli.flags.shared import DrafterFlags, ModelFlags, command_line
from mlx_spec.cli.output.terminal import note, printable
from mlx_spec.distributed.launch import launched_group, sharded
from mlx_spec.distributed.watchdog import open_sockets, watching
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import ArgumentError
from mlx_spec.loading.drafter import small_model_for
from mlx_spec.loading.drafter_kinds import kind_of
from mlx_spec.loading.load import find_target, finish_loading, open_target, resolved_options
from mlx_spec.loading.options import AUTO, LoadOptions, name_or_none
from mlx_spec.model import Model
from mlx_spec.progress import spinner
from mlx_spec.prompting.chat_template import has_thinking_switch
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.zoo.targets import cards_of, is_on_disk


def load_options(
    model_flags: ModelFlags,
    drafter_flags: DrafterFlags,
    template_variables: dict[str, Any] | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    uses_configured_drafter: bool = True,
    learn: bool | None = False,
) -> LoadOptions:
    """Return what the flags and the config file ask `load` for.

    Args:
        model_flags, drafter_flags: The parsed flags.
        template_variables: The chat template's variables in the requests to come. A drafter is probed with them.
        tokenizer_config: Settings that replace those of the model's tokenizer, as in mlx-lm.
        uses_configured_drafter: Whether `--drafter auto` takes the drafter that the config file names.
        learn: Whether replies are kept. With None, the config file decides.
    """
    drafter = drafter_flags.drafter
    if drafter_flags.draft_model:
        if drafter != "auto":
            raise ArgumentError("--draft-model and --drafter both name the drafter. Give one of them.")
        drafter = drafter_flags.draft_model
    same_names = asdict(model_flags)
    options = LoadOptions(
        name=same_names.pop("model"),
        **same_names,
        drafter=name_or_none(drafter),
        weaver=name_or_none(drafter_flags.weaver),
        lookup=drafter_flags.lookup,
        learn=learn,
        template_variables=template_variables,
        tokenizer_config=tokenizer_config,
        uses_configured_drafter=uses_configured_drafter,
    )
    return resolved_options(options)


def load_model(options: LoadOptions) -> tuple[Model, TokenizerWrapper]:
    """Return the model and its tokenizer."""
    with load_spinner(options.name):
        return finish_loading(open_target(find_target(options), options), options)


@contextmanager
def load_on_all_ranks(options: LoadOptions) -> Iterator[tuple[Model, TokenizerWrapper]]:
    """Give the block the model and its tokenizer. Under `mlx.launch` the model is sharded, and only rank 0 enters."""
    earlier_sockets = open_sockets()
    group = launched_group()
    if group is None:
        yield load_model(options)  # No variable holds the model, so a chat can free it to load another.
        return
    ring_sockets = open_sockets() - earlier_sockets
    with watching(ring_sockets), ExitStack() as stack:
        # The other ranks stay inside `sharded` until they exit, so their spinner would never end.
        with load_spinner(options.name) if group.rank() == 0 else nullcontext():
            loaded = stack.enter_context(sharded(group, options))
        yield loaded


def target_flags(model: Model, options: LoadOptions) -> dict[str, str]:
    """Return the flags that select the very target that was loaded, with their values."""
    values = {
        "--model": model.name,
        "--revision": options.revision,
        "--bits": options.bits,
        "--adapter-path": options.adapter_path,
    }
    return {flag: str(value) for flag, value in values.items() if value}


def warn_if_thinking_is_fixed(think: bool | None, model: Model, tokenizer: TokenizerWrapper) -> None:
    """Warn if --think or --no-think was given, and the model's chat template has no such switch."""
    if think is not None and not has_thinking_switch(tokenizer):
        flag = "--think" if think else "--no-think"
        note(f"{flag} has no effect: the chat template of {model.name} has no such switch.", "yellow")


def load_spinner(name: str | None) -> AbstractContextManager[None]:
    return spinner(printable(f"Loading {name}"))


def describe_model(model: Model) -> str:
    """Return what runs and how it drafts, as in "qwen3.5-9b on metal, native, DFlash + Weaver + lookup"."""
    parts = []
    if model.trained_drafter is not None:
        parts.append(kind_of(model.trained_drafter).label.format(model.drafter))
    if model.weaver:
        parts.append("Weaver")
    if model.lookup:
        parts.append("lookup")
    drafting = " + ".join(parts) if parts else "no drafter"
    keeping = "" if model.memo.keep_reply is None else ", keeping replies on disk"
    layers = "native" if isinstance(model.target, NativeTarget) else "wrapped"
    return f"{model.name} on {model.backend}, {layers}, {drafting}{keeping}"


def note_speed_hint(model: Model, options: LoadOptions) -> None:
    """Say how to make the model faster, if it runs unquantized or without a drafter that the user wanted."""
    is_unquantized = not stored_quantization(read_target_config(model.folder))
    advice = []
    if is_unquantized:
        advice.append("This model is not quantized. To make it faster, add --bits 4.")
    if model.drafter is None and options.drafter == AUTO and isinstance(model.target, TreeTarget):
        remedies = []
        small = small_model_for(model)
        if small is not None and not is_on_disk(small):
            pull = f"`mlx-spec pull {small.name}` ({small.download_gb:.1f} GB)"
            remedies.append(f"To make it faster, run {pull}. That small model then drafts for it.")
        # If a card's drafter has failed, a warning has said why. A small model is pulled to draft for another.
        if not any(card.pairings or card.drafts_for for card in cards_of(model.name, model.folder)):
            flags = target_flags(model, options) | ({"--bits": "4"} if is_unquantized else {})
            train = f"`mlx-spec train {command_line(flags)} --out my-drafter`"
            remedies.append(f"To train one, which takes hours to days on a CPU, run {train}.")
        if remedies:
            advice += ["This model has no drafter.", *remedies]
    if advice:
        note(" ".join(advice))
