"""The flags that several commands share. Where mlx-lm has one for the same thing, it is spelled the same."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlx_spec.errors import ArgumentError

Flags = dict[str, tuple[Any, Any]]  # by name: the annotation and the default


def _panel(title: str, **flags: tuple[Any, Any, str] | tuple[Any, Any, str, list[str]]) -> Flags:
    """Each flag is its type, its default, its help and perhaps its spellings."""
    return {
        name: (Annotated[kind, Option(*(more[0] if more else ()), help=text, rich_help_panel=title)], default)
        for name, (kind, default, text, *more) in flags.items()
    }


MODEL = _panel(
    "Model",
    model=(str | None, None, "A zoo name, hub id or folder. By default, the best for this machine."),
    adapter_path=(str | None, None, "A folder with LoRA adapters for the model."),
    revision=(str | None, None, "A branch, tag or commit of the model on the hub."),
    bits=(int | None, None, "Quantise an unquantised model to 4 or 8 bits, once."),
    backend=(str, "auto", "auto, metal, cpu or mlx."),
    precise=(bool, False, "Float32 activations and an unquantised drafter.", ["--precise"]),
    trust_remote_code=(bool, False, "Run code that the model's folder holds.", ["--trust-remote-code"]),
)
DRAFTER = _panel(
    "Drafting",
    drafter=(str, "auto", "The hub id or folder of a drafter or a small model, auto or none."),
    weaver=(str, "auto", "A hub id, folder or file, auto or none."),
    lookup=(bool, True, "Also propose text copied from the context."),
    draft_model=(str | None, None, "A small model as the drafter."),
)
REPLY = {
    **_panel(
        "Drafting",
        tree_size=(str, "auto", "Nodes in a round: 1 (plain decoding) to 64, or auto."),
        num_draft_tokens=(int | None, None, "The same, without the root."),
        acceptance=(str, "exact", "exact, or rejection for Leviathan's rule on a chain."),
    ),
    **_panel(
        "Sampling",
        temp=(float, 0.0, "Temperature; 0 is greedy."),
        top_p=(float, 1.0, "Keep the likeliest tokens up to this mass."),
        top_k=(int, 0, "Keep this many tokens; 0 keeps all."),
        min_p=(float, 0.0, "Keep tokens this likely, relative to the best."),
        seed=(int | None, None, "The same seed gives the same text."),
        repetition_penalty=(float | None, None, "Above 1, recent tokens become less likely."),
    ),
    **_panel(
        "Prompt and cache",
        chat_template_args=(
            str | None,
            None,
            """Variables for the chat template, as JSON: '{"enable_thinking": false}'.""",
            ["--chat-template-args", "--chat-template-config"],
        ),
        prefill_step_size=(int, 512, "Prompt tokens that are read in one pass."),
        kv_bits=(int | None, None, "Quantise the cache to 2, 4 or 8 bits."),
        kv_group_size=(int, 64, "Its group size."),
        quantized_kv_start=(int, 5000, "The length from which it is quantised."),
    ),
}
TRACE = _panel(
    "Drafting",
    trace=(bool, False, "Colour the text by where each token came from.", ["--trace"]),
    trace_trees=(bool, False, "Draw each round's tree, with the accepted path.", ["--trace-trees"]),
)
MaxTokens = Annotated[int, Option("--max-tokens", "-m", help="The longest reply; -1 for no limit.")]
SystemPrompt = Annotated[str | None, Option(help="The system message.")]
Prompts = Annotated[list[Path] | None, Option(help="A JSON Lines or text file of prompts. May be repeated.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def taking(*groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer these flags in place of a command's `**flags`."""

    def extend(command: Any) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()
        own += (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for group in groups
            for name, (annotation, default) in group.items()
        )
        command.__signature__, command.__annotations__ = inspect.Signature(own), {p.name: p.annotation for p in own}
        return command

    return extend


def _load_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: flags[name] for name in (*MODEL, "lookup") if name != "model"}
    if flags.get("draft_model") and flags["drafter"] != "auto":
        raise ArgumentError("--draft-model and --drafter both name the drafter. Give one of them.")
    names = {"drafter": flags.get("draft_model") or flags["drafter"], "weaver": flags["weaver"]}
    return options | {key: None if name.lower() == "none" else name for key, name in names.items()}


def load_model(flags: dict[str, Any]) -> tuple[Any, ...]:
    options = _load_options(flags)
    from mlx_spec.loading import load

    return load(flags["model"], **options)


@contextmanager
def model_on_all_ranks(flags: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """As `load_model`. Under mlx.launch the model is split, and only rank 0 enters."""
    from mlx_spec.distributed import launched_group, sharded
    from mlx_spec.watchdog import open_sockets, watching

    before = open_sockets()
    if (group := launched_group()) is None:
        yield load_model(flags)
    else:
        with watching(open_sockets() - before), sharded(group, flags["model"], **_load_options(flags)) as loaded:
            yield loaded


def parse_tree_size(text: str) -> int | str:
    from mlx_spec.engine.settings import checked_tree_size

    size = int(text) if text.isdecimal() else text
    checked_tree_size(size, auto=1)
    return size


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    """`text` is the JSON, or the name of a file that holds it."""
    try:
        content = json.loads(text if text.lstrip().startswith(("{", "[")) else Path(text).expanduser().read_bytes())
    except OSError as error:
        raise ArgumentError(f"{flag} is not JSON, and cannot be read as a file: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{flag} is not valid JSON ({error}). Mend it.") from error
    if not isinstance(content, dict):
        raise ArgumentError(f"{flag} must be a JSON object, in braces.")
    return content


def template_variables(flags: dict[str, Any]) -> dict[str, Any]:
    text = flags["chat_template_args"]
    return parse_json_object("--chat-template-args", text) if text else {}


def reply_options(flags: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """The keywords of `stream_generate`. As far as can be, they are checked before a model is loaded for them."""
    from mlx_spec.engine.settings import checked_max_tokens, checked_sampling

    sampling = {"temperature": flags["temp"], **{name: flags[name] for name in ("top_p", "top_k", "min_p", "seed")}}
    checked_sampling(**sampling)
    if flags["num_draft_tokens"] is not None and flags["tree_size"] != "auto":
        raise ArgumentError("--num-draft-tokens and --tree-size both set the size of a round. Give one of them.")
    size = flags["tree_size"] if flags["num_draft_tokens"] is None else str(flags["num_draft_tokens"] + 1)
    same = ("acceptance", "repetition_penalty", "prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")
    limits = {"max_tokens": checked_max_tokens(max_tokens), "tree_size": parse_tree_size(size)}
    return {**sampling, **limits, **{name: flags[name] for name in same}}
