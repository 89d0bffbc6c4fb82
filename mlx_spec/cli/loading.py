"""Loads the model that the flags name, with a spinner that says so."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from mlx_spec.cli import flags as options
from mlx_spec.cli.terminal import note, printable
from mlx_spec.errors import ArgumentError
from mlx_spec.loading.options import LoadOptions
from mlx_spec.progress import spinner


def starting(flags: dict[str, Any]) -> AbstractContextManager[None]:
    """Return a spinner for the first imports of MLX and mlx-lm, which take seconds."""
    return spinner(printable(f"Loading {flags['model'] or 'the default model'}"))


def load_model(flags: dict[str, Any], template_variables: dict[str, Any] | None = None) -> tuple[Any, Any]:
    """Return the model and its tokenizer. A drafter is probed under `template_variables`, if they are known."""
    keywords = _keywords(flags, template_variables)
    with starting(flags):
        from mlx_spec.loading.load import finish_loading, load_target
    with _loading(flags):
        load_options = LoadOptions(name=flags["model"], **keywords)
        return finish_loading(load_target(load_options), load_options)


@contextmanager
def model_on_all_ranks(flags: dict[str, Any], template_variables: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Do what `load_model` does. Under mlx.launch the model is split, and only rank 0 enters."""
    with starting(flags):
        from mlx_spec.distributed.launch import launched_group, sharded
        from mlx_spec.distributed.watchdog import open_sockets, watching

    before = open_sockets()
    if (group := launched_group()) is None:
        yield load_model(flags, template_variables)
        return
    with watching(open_sockets() - before), ExitStack() as stack:
        with _loading(flags) if group.rank() == 0 else nullcontext():
            loaded = stack.enter_context(
                sharded(group, LoadOptions(name=flags["model"], **_keywords(flags, template_variables)))
            )
        yield loaded


def warn_if_thinking_is_fixed(flags: dict[str, Any], name: str, tokenizer: Any) -> None:
    """Say so if --think or --no-think asks for something that the model's chat template cannot do."""
    from mlx_spec.chat.thinking import has_thinking_switch

    if flags["think"] is not None and not has_thinking_switch(tokenizer):
        note(f"{options.think_flag(flags)} has no effect: the chat template of {name} has no such switch.", "yellow")


def _loading(flags: dict[str, Any]) -> AbstractContextManager[None]:
    from mlx_spec.zoo.cards import default_card

    return spinner(printable(f"Loading {flags['model'] or default_card().name}"))


def _keywords(flags: dict[str, Any], template_variables: dict[str, Any] | None) -> dict[str, Any]:
    if flags.get("draft_model") and flags["drafter"] != "auto":
        raise ArgumentError("--draft-model and --drafter both name the drafter. Give one of them.")
    keywords = {name: flags[name] for name in (*options.MODEL, "lookup") if name != "model"}
    names = {"drafter": flags.get("draft_model") or flags["drafter"], "weaver": flags["weaver"]}
    keywords |= {key: None if name.lower() == "none" else name for key, name in names.items()}
    return {**keywords, "template_variables": template_variables}
