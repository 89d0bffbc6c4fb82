"""The flags that several commands share. Where mlx-lm has one for the same thing, it is spelled the same."""

import inspect
import json
from collections.abc import Callable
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
        temp=(
            float | None,
            None,
            "Temperature; 0 is greedy. By default generate is greedy, and chat and serve sample as the model's "
            "publisher recommends.",
        ),
        top_p=(float | None, None, "Keep the likeliest tokens up to this mass."),
        top_k=(int | None, None, "Keep this many tokens; 0 keeps all."),
        min_p=(float | None, None, "Keep tokens this likely, relative to the best."),
        seed=(int | None, None, "The same seed gives the same text."),
        repetition_penalty=(float | None, None, "Above 1, recent tokens become less likely."),
    ),
    **_panel(
        "Prompt and cache",
        think=(
            bool | None,
            None,
            "Let the model think before it answers. By default generate does not, and chat and serve do.",
            ["--think/--no-think"],
        ),
        chat_template_args=(
            str | None,
            None,
            """Variables for the chat template, as JSON: '{"reasoning_effort": "low"}'.""",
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
MaxTokens = Annotated[
    int | None,
    Option(
        "--max-tokens", "-m", help="The longest reply; -1 for no limit.", show_default="until the reply ends or loops"
    ),
]
SAMPLING_KEYWORDS = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}  # by flag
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


def template_variables(flags: dict[str, Any], think_by_default: bool | None = None) -> dict[str, Any]:
    """Return the chat template's variables. `think_by_default` applies if no flag switches thinking on or off."""
    from mlx_spec.chat.thinking import requested_thinking

    text = flags["chat_template_args"]
    variables = parse_json_object("--chat-template-args", text) if text else {}
    requested = requested_thinking(variables)
    if requested is not None:
        if flags["think"] not in (None, requested):
            raise ArgumentError(f"{think_flag(flags)} contradicts --chat-template-args. Leave out one of them.")
        return variables
    think = think_by_default if flags["think"] is None else flags["think"]
    return variables if think is None else {**variables, "enable_thinking": think}


def think_flag(flags: dict[str, Any]) -> str:
    return "--think" if flags["think"] else "--no-think"


def reply_options(flags: dict[str, Any], max_tokens: int | None) -> dict[str, Any]:
    """Return the keywords of `stream_generate`. They hold only the sampling settings that a flag names.

    As far as possible, they are checked here, before a model is loaded for them.
    """
    from mlx_spec.engine.settings import checked_max_tokens, checked_sampling

    sampling = {keyword: flags[flag] for flag, keyword in SAMPLING_KEYWORDS.items() if flags[flag] is not None}
    checked_sampling({**sampling, "seed": flags["seed"]})
    if flags["num_draft_tokens"] is not None and flags["tree_size"] != "auto":
        raise ArgumentError("--num-draft-tokens and --tree-size both set the size of a round. Give one of them.")
    size = flags["tree_size"] if flags["num_draft_tokens"] is None else str(flags["num_draft_tokens"] + 1)
    same = ("acceptance", "repetition_penalty", "prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")
    return {
        **sampling,
        "seed": flags["seed"],
        "max_tokens": -1 if max_tokens is None else checked_max_tokens(max_tokens),
        "tree_size": parse_tree_size(size),
        **{name: flags[name] for name in same},
    }
