"""The flags that several commands share. Where mlx-lm has a flag for the same thing, ours is spelled the same.

Each dataclass is a group of flags, which a command takes as one parameter: see `expand_flag_groups`.
"""

import json
import os
import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import Argument, BadParameter, Option

from mlx_spec.cli.flags.sampling import SamplingFlags
from mlx_spec.cli.flags.template import read_template
from mlx_spec.engine.checks import checked_max_tokens, whole_number
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.thinking import requested_thinking
from mlx_spec.user_input import read_text, user_path

if TYPE_CHECKING:
    from mlx_spec.engine.settings import TreeSize
    from mlx_spec.options import GenerationOptions

# Each of these declares a flag in one panel of the help.
_model_flag = partial(Option, rich_help_panel="Model")
_drafting_flag = partial(Option, rich_help_panel="Drafting")
_prompt_flag = partial(Option, rich_help_panel="Prompt and cache")


def _parse_max_tokens(text: str) -> int:
    try:
        return int(text)
    except ValueError:  # Other programs have -m for the model.
        raise BadParameter(f"{text!r} is not a number of tokens. To choose a model, use --model") from None


ModelArgument = Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")]
FilesFlag = Annotated[
    list[Path] | None, Option("--file", "-f", help="Put this text file or image before the message. May be repeated.")
]
ImagesFlag = Annotated[list[Path] | None, Option("--image", help="Put this image before the message. May be repeated.")]
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]
MaxTokensFlag = Annotated[
    int | None,
    Option(
        "--max-tokens",
        "-m",
        help="Cut a reply after this many tokens. -1 sets no limit, and also lets a reply that loops go on.",
        show_default="until the reply ends or loops",
        parser=_parse_max_tokens,
        metavar="<int>",
    ),
]
PromptFilesFlag = Annotated[
    list[Path] | None,
    Option(help="Take the prompts from this text, JSON, JSON Lines, CSV or TSV file. May be repeated."),
]
SystemPromptFlag = Annotated[str | None, Option(help="Start the conversation with this system message.")]


@dataclass(frozen=True)
class ModelFlags:
    """The flags that say which target model to load, and how."""

    model: Annotated[
        str | None,
        _model_flag(
            help="Load this model: a name from `mlx-spec models`, a Hugging Face id or a folder. "
            "The default is the one in the config file, or else the best one for this machine."
        ),
    ] = None
    adapter_path: Annotated[str | None, _model_flag(help="Apply the LoRA adapters in this folder to the model.")] = None
    revision: Annotated[
        str | None, _model_flag(help="Load this branch, tag or commit of the model from Hugging Face.")
    ] = None
    bits: Annotated[
        int | None, _model_flag(help="Quantize an unquantized model to 4 or 8 bits, and keep the result for next time.")
    ] = None
    backend: Annotated[
        str,
        _model_flag(
            help="Run on our kernels (metal or cpu), on MLX's built-in ones (mlx), or on the best here (auto)."
        ),
    ] = "auto"
    precise: Annotated[
        bool, _model_flag("--precise", help="Keep activations in float32, and leave the drafter unquantized.")
    ] = False
    exact: Annotated[
        bool,
        _model_flag(
            "--exact",
            help="Give the same text with any drafter, tree size or batch, bit for bit. On a Mac it is slower.",
        ),
    ] = False
    trust_remote_code: Annotated[
        bool, _model_flag("--trust-remote-code", help="Allow Python code in the model's folder to run.")
    ] = False

    def with_name(self, name: str | None) -> "ModelFlags":
        """Return these flags with the model that the command's argument names, if there is one."""
        if name is None:
            return self
        if self.model not in (None, name):
            raise ArgumentError(f"Two models are named: {name} and {self.model}. Give one of them.")
        return replace(self, model=name)


@dataclass(frozen=True)
class DrafterFlags:
    """The flags that say what proposes the draft tokens."""

    drafter: Annotated[
        str,
        _drafting_flag(
            help="Draft with this drafter or small model: a Hugging Face id, a folder, auto for the model's own, "
            "or none."
        ),
    ] = "auto"
    weaver: Annotated[
        str,
        _drafting_flag(
            help="Rescore the drafter's candidates with this Weaver: a Hugging Face id, a folder, a file, "
            "auto for the drafter's own, or none."
        ),
    ] = "auto"
    lookup: Annotated[
        bool, _drafting_flag(help="Also draft from the n-gram cache of the prompt and of earlier replies.")
    ] = True
    draft_model: Annotated[
        str | None, _drafting_flag(help="Draft with this small model, which must share the model's vocabulary.")
    ] = None

    def named(self) -> dict[str, str]:
        """Return the flags that choose another drafter or Weaver than the default, with their values."""
        values = {"--drafter": self.draft_model or self.drafter, "--weaver": self.weaver}
        return {flag: value for flag, value in values.items() if value != "auto"}


@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    """The flags that apply to each reply of `generate`, `chat` and `serve`."""

    tree_size: Annotated[
        str,
        _drafting_flag(
            help="Verify this many tree nodes in each round, the root included: from 1 (plain decoding) to 64. "
            "auto chooses the fastest size in each round."
        ),
    ] = "auto"
    num_draft_tokens: Annotated[
        int | None,
        _drafting_flag(
            help="Verify this many draft tokens in each round. The root does not count, so N means --tree-size N+1. "
            "The Python keyword num_draft_tokens differs: it is a depth."
        ),
    ] = None
    acceptance: Annotated[
        str,
        _drafting_flag(
            help="Accept a draft token if the model samples that very token (exact), "
            "or draft chains and accept them by rejection sampling (rejection)."
        ),
    ] = "exact"
    learn: Annotated[
        bool | None,
        _drafting_flag(
            "--learn/--no-learn",
            help="Keep each prompt and its reply on disk, to draft from in later runs and to train on. "
            "By default the config file decides, or else nothing is kept. `mlx-spec forget` deletes them.",
        ),
    ] = None
    sampling: SamplingFlags
    think: Annotated[
        bool | None,
        _prompt_flag(
            "--think/--no-think",
            help="Let the model think before it answers. By default generate does not, and chat and serve do.",
        ),
    ] = None
    chat_template: Annotated[
        str | None,
        _prompt_flag(help="Use this Jinja text, or the text in this file, in place of the model's chat template."),
    ] = None
    chat_template_args: Annotated[
        str | None,
        _prompt_flag(
            "--chat-template-args",
            "--chat-template-config",
            help="""Set variables of the chat template with a JSON object, such as '{"reasoning_effort": "low"}'. """
            "It is also called --chat-template-config.",
        ),
    ] = None
    max_image_tokens: Annotated[
        int | None,
        _prompt_flag(
            help="Scale each image down to at most this many tokens. By default the model decides, up to 2048."
        ),
    ] = None
    prefill_step_size: Annotated[int, _prompt_flag(help="Prefill at most this many prompt tokens in one pass.")] = 512
    kv_bits: Annotated[int | None, _prompt_flag(help="Quantize the KV cache to 2, 4 or 8 bits.")] = None
    kv_group_size: Annotated[
        int, _prompt_flag(help="With --kv-bits, quantize the KV cache in groups of this many values.")
    ] = 64
    quantized_kv_start: Annotated[
        int, _prompt_flag(help="With --kv-bits, quantize the KV cache once it holds this many tokens.")
    ] = 5000
    kv_budget: Annotated[
        int | None,
        _prompt_flag(
            help="Keep only about this many tokens in the KV cache, the most important ones. This changes the text."
        ),
    ] = None
    max_kv_size: Annotated[
        int | None,
        _prompt_flag(help="As in mlx-lm, attend only to this many tokens: the first four and the latest."),
    ] = None

    @property
    def think_flag(self) -> str:
        """The spelling in which the thinking flag was given, for use in messages."""
        return "--think" if self.think else "--no-think"

    def options(self) -> "GenerationOptions":
        """Return the keywords for `stream_generate`. They hold only those sampling options that a flag sets.

        The sampling options and the tree size are checked here, so that a mistake is reported before a model loads.
        """
        return {
            **self.sampling.options(),
            "tree_size": self._requested_tree_size(),
            "acceptance": cast(Literal["exact", "rejection"], self.acceptance),  # The request checks it.
            "max_image_tokens": self.max_image_tokens,
            "prefill_step_size": self.prefill_step_size,
            "kv_bits": self.kv_bits,
            "kv_group_size": self.kv_group_size,
            "quantized_kv_start": self.quantized_kv_start,
            "kv_budget": self.kv_budget,
            "max_kv_size": self.max_kv_size,
        }

    def tokenizer_config(self) -> dict[str, Any]:
        """Return the keywords for the tokenizer. It chooses its format of tool calls by the template that it loads."""
        return {"chat_template": read_template(self.chat_template)} if self.chat_template else {}

    def template_variables(self, think_by_default: bool | None = None) -> dict[str, Any]:
        """Return the chat template's variables. `think_by_default` applies if no flag switches thinking on or off."""
        variables = {}
        if self.chat_template_args:
            variables = parse_json_object("--chat-template-args", self.chat_template_args)
        requested = requested_thinking(variables)
        if requested is not None:
            if self.think is not None and self.think != requested:
                raise ArgumentError(f"{self.think_flag} contradicts --chat-template-args. Leave out one of them.")
            return variables
        think = think_by_default if self.think is None else self.think
        if think is not None:
            variables["enable_thinking"] = think
        return variables

    def _requested_tree_size(self) -> "TreeSize":
        from mlx_spec.kernels.layout import MAX_NODES

        if self.num_draft_tokens is None:
            return parse_tree_size(self.tree_size)
        if self.tree_size != "auto":
            raise ArgumentError("--num-draft-tokens and --tree-size both set the size of a round. Give one of them.")
        # The tree has one more node than it has draft tokens: its root.
        return whole_number("--num-draft-tokens", self.num_draft_tokens, 0, MAX_NODES - 1) + 1


@dataclass(frozen=True)
class TraceFlags:
    """The flags that show how a reply was drafted."""

    trace: Annotated[
        bool, _drafting_flag("--trace", help="Color each token by what proposed it: the drafter, lookup or a grammar.")
    ] = False
    trace_trees: Annotated[
        bool, _drafting_flag("--trace-trees", help="Draw each round's draft tree, with the accepted path.")
    ] = False

    @property
    def is_tracing(self) -> bool:
        return self.trace or self.trace_trees


def command_line(flags: dict[str, str]) -> str:
    """Return flags and their values as a user can type them in a shell."""
    return shlex.join(word for flag_and_value in flags.items() for word in flag_and_value)


def token_limit(max_tokens: int | None) -> int | None:
    """Check --max-tokens, and return it as the `max_tokens` keyword."""
    return None if max_tokens is None else checked_max_tokens(max_tokens)


def parse_tree_size(text: str) -> "TreeSize":
    """Check --tree-size, and return it as the `tree_size` keyword."""
    from mlx_spec.engine.settings import checked_tree_size

    if text == "auto":
        return "auto"
    size = int(text) if text.isdecimal() else text
    return checked_tree_size(size, auto=1)


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    """Return the JSON object that `flag` was given. `text` is the JSON itself, or the name of a file that holds it."""
    is_inline = text.lstrip().startswith(("{", "["))
    if not is_inline and not os.path.exists(user_path(text)):
        raise ArgumentError(
            f"{flag} is neither JSON nor a file. Give a JSON object in braces, or the path of a file that holds one."
        )
    source = text if is_inline else read_text(text, flag)
    try:
        content = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(
            f"{flag} is not valid JSON ({error}). Check its brackets, and put double quotes around names and strings."
        ) from error
    if not isinstance(content, dict):
        raise ArgumentError(f"{flag} must be a JSON object, in braces.")
    return content
