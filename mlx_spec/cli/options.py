"""The flags that several commands share. Where mlx-lm has one for the same thing, it is spelled the same."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlx_spec.errors import ArgumentError

MODEL, DRAFTING, SAMPLING = "Model", "Drafting", "Sampling"

Model = Annotated[
    str | None,
    Option(
        "--model", help="A zoo name, hub id or folder.", show_default="the best for this machine", rich_help_panel=MODEL
    ),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.", rich_help_panel=MODEL)]
AdapterPath = Annotated[str | None, Option(help="A folder with LoRA adapters for the model.", rich_help_panel=MODEL)]
Bits = Annotated[int | None, Option(help="Quantise an unquantised model to 4 or 8 bits, once.", rich_help_panel=MODEL)]
Backend = Annotated[str, Option(help="auto, metal, cpu or mlx.", rich_help_panel=MODEL)]
Precise = Annotated[
    bool, Option("--precise", help="Float32 activations and an unquantised drafter.", rich_help_panel=MODEL)
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run code that the model's folder holds.", rich_help_panel=MODEL)
]
Drafter = Annotated[str, Option(help="A hub id or folder, auto or none.", rich_help_panel=DRAFTING)]
Weaver = Annotated[str, Option(help="A hub id, folder or file, auto or none.", rich_help_panel=DRAFTING)]
Lookup = Annotated[bool, Option(help="Also propose text copied from the context.", rich_help_panel=DRAFTING)]
TreeSize = Annotated[str, Option(help="Nodes in a round: 1 (plain decoding) to 64, or auto.", rich_help_panel=DRAFTING)]
MaxTokens = Annotated[int, Option("--max-tokens", "-m", help="The longest reply; -1 for no limit.")]
SystemPrompt = Annotated[str | None, Option(help="The system message.")]
Temp = Annotated[float, Option(min=0, help="Temperature; 0 is greedy.", rich_help_panel=SAMPLING)]
TopP = Annotated[
    float, Option(min=0, max=1, help="Keep the likeliest tokens up to this mass.", rich_help_panel=SAMPLING)
]
TopK = Annotated[int, Option(min=0, help="Keep this many tokens; 0 keeps all.", rich_help_panel=SAMPLING)]
MinP = Annotated[
    float, Option(min=0, max=1, help="Keep tokens this likely, relative to the best.", rich_help_panel=SAMPLING)
]
Seed = Annotated[int | None, Option(help="The same seed gives the same text.", rich_help_panel=SAMPLING)]
Prompts = Annotated[list[Path] | None, Option(help="A JSON Lines or text file of prompts. May be repeated.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

LOAD_FLAGS = ("adapter_path", "revision", "bits", "backend", "precise", "trust_remote_code", "lookup")


def load_model(flags: dict[str, Any]) -> tuple[Any, ...]:
    """`flags` are a command's arguments by name; those that it lacks keep the defaults of `load`."""
    from mlx_spec.loading import load

    options = {name: flags[name] for name in LOAD_FLAGS if name in flags}
    options |= {
        name: None if flags[name].lower() == "none" else flags[name] for name in ("drafter", "weaver") if name in flags
    }
    return load(flags["model"], **options)


def parse_tree_size(text: str) -> int | str:
    from mlx_spec.engine.settings import checked_tree_size

    size = int(text) if text.isdecimal() else text
    checked_tree_size(size, auto=1)
    return size


def reply_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `stream_generate`, checked before a model is loaded for them."""
    from mlx_spec.engine.settings import checked_max_tokens, checked_sampling

    sampling = {"temperature": flags["temp"], **{name: flags[name] for name in ("top_p", "top_k", "min_p", "seed")}}
    checked_sampling(**sampling)
    if "" in (stop := flags.get("stop") or []):
        raise ArgumentError("--stop is empty. Give it some text.")
    limits = {"max_tokens": checked_max_tokens(flags["max_tokens"]), "tree_size": parse_tree_size(flags["tree_size"])}
    return {**sampling, **limits, "stop": stop}
