"""`load`: from a name to a model that is ready to run."""

import os
from os import PathLike, fspath
from typing import Any, Literal, NamedTuple, overload

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.errors import ArgumentError, reporting_os_errors
from mlx_spec.kernels.memory import set_memory_limits
from mlx_spec.kernels.select import check_backend
from mlx_spec.learning.learned import with_stored_replies
from mlx_spec.loading.drafter import add_drafter
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.target import BuildTarget, open_model
from mlx_spec.loading.user_config import with_user_defaults
from mlx_spec.loading.vision import with_vision
from mlx_spec.loading.warm_up import warm_up
from mlx_spec.model import Model
from mlx_spec.zoo.cards import Card, canonical_name
from mlx_spec.zoo.targets import LocatedTarget, check_requirements, locate_target
from mlx_spec.zoo.usage import remember_use

Name = str | PathLike[str] | None
Config = dict[str, Any]


@overload
def load(
    path_or_hf_repo: Name = None,
    tokenizer_config: Config | None = None,
    model_config: Config | None = None,
    adapter_path: str | None = None,
    lazy: bool = False,
    return_config: Literal[False] = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    drafter: Name = "auto",
    weaver: Name = "auto",
    lookup: bool = True,
    bits: int | None = None,
    backend: str = "auto",
    precise: bool = False,
    exact: bool = False,
    learn: bool | None = None,
) -> tuple[Model, TokenizerWrapper]: ...


@overload
def load(
    path_or_hf_repo: Name = None,
    tokenizer_config: Config | None = None,
    model_config: Config | None = None,
    adapter_path: str | None = None,
    lazy: bool = False,
    return_config: Literal[True] = ...,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    drafter: Name = "auto",
    weaver: Name = "auto",
    lookup: bool = True,
    bits: int | None = None,
    backend: str = "auto",
    precise: bool = False,
    exact: bool = False,
    learn: bool | None = None,
) -> tuple[Model, TokenizerWrapper, Config]: ...


def load(
    path_or_hf_repo: Name = None,
    tokenizer_config: Config | None = None,
    model_config: Config | None = None,
    adapter_path: str | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    drafter: Name = "auto",
    weaver: Name = "auto",
    lookup: bool = True,
    bits: int | None = None,
    backend: str = "auto",
    precise: bool = False,
    exact: bool = False,
    learn: bool | None = None,
) -> tuple[Model, TokenizerWrapper] | tuple[Model, TokenizerWrapper, Config]:
    """Load a model and its drafter, and download them first if necessary. The positional arguments are mlx-lm's.

    Args:
        path_or_hf_repo: A zoo name, a hub id or a folder. If it is omitted, the default in the user's config file,
            or else the best for this machine.
        tokenizer_config: Keywords for the tokenizer.
        model_config: Values that override those of the model's `config.json`.
        adapter_path: A folder with LoRA adapters.
        lazy: This has no effect, because weights are packed for the kernels as they load.
        return_config: Also return the model's config.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow code in the model's folder to run.
        drafter: The hub id or folder of a drafter or of a small model. "auto" takes the one that the user's config
            file or the zoo lists for the model, or else its family's small model if that is on disk. With None, no
            trained drafter is used.
        weaver: The hub id, folder or file of a Weaver. "auto" takes the one that goes with the drafter. With None, no
            Weaver is used.
        lookup: Also draft from the n-gram cache, which holds the prompt and the model's earlier replies.
        bits: 4 or 8 quantizes an unquantized model once, and keeps the result. Zoo models already have 4 bits.
        backend: "metal" or "cpu" for our kernels, "mlx" for MLX's own operations, or "auto" for the best here.
        precise: Keep activations in float32, and the drafter unquantized.
        exact: Make the text independent of the drafter, the tree size and the batch, bit for bit. On Metal this costs
            some speed. A model or a backend that cannot promise it is refused.
        learn: Keep each prompt and its reply on disk, so that later runs draft from them. If it is omitted, the user's
            config file decides, and by default nothing is kept. `mlx-spec forget` deletes them.

    Returns:
        The model and its tokenizer, and with `return_config` also its config.

    Raises:
        MlxSpecError: If something cannot be found, downloaded or used.
    """
    options = LoadOptions(
        name=_as_text(path_or_hf_repo),
        drafter=_as_text(drafter),
        weaver=_as_text(weaver),
        lookup=lookup,
        bits=bits,
        backend=backend,
        precise=precise,
        exact=exact,
        learn=learn,
        revision=revision,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
        tokenizer_config=tokenizer_config,
        model_config=model_config,
    )
    options = resolved_options(options)
    loaded = open_target(find_target(options), options)
    model, tokenizer = finish_loading(loaded, options)
    if return_config:
        return model, tokenizer, loaded.config
    return model, tokenizer


class LoadedTarget(NamedTuple):
    """A model without a drafter, with its config and the zoo's cards that match it."""

    model: Model
    config: Config
    cards: list[Card]


def resolved_options(options: LoadOptions) -> LoadOptions:
    """Check the options, and add the defaults from the user's config file. The three steps below need the result."""
    _check_options(options)
    return with_user_defaults(options)


def options_for_another_model(first: LoadOptions, name: str) -> LoadOptions:
    """Return how to load a model beside a command's first. The flags that name files or permit code do not apply."""
    shared = ("lookup", "precise", "backend", "exact", "learn", "template_variables")
    return resolved_options(LoadOptions(name=name, **{option: getattr(first, option) for option in shared}))


@reporting_os_errors()
def find_target(options: LoadOptions, ranks: int = 1) -> LocatedTarget:
    """Do the first step of `load`: download and quantize the target, if that has not been done."""
    assert options.name is not None  # `resolved_options` has chosen the default model.
    check_requirements(options.name, _tokenizer_config(options)["trust_remote_code"])
    return locate_target(
        options.name, options.revision, options.bits, options.trust_remote_code, ranks, options.is_update
    )


@reporting_os_errors()
def open_target(located: LocatedTarget, options: LoadOptions, build: BuildTarget | None = None) -> LoadedTarget:
    """Do the second step of `load`: read the target's weights. In a distributed run, all ranks do the first two."""
    set_memory_limits()
    model, config = open_model(located.name, located.folder, options, build)
    return LoadedTarget(model, config, located.cards)


@reporting_os_errors()
def finish_loading(loaded: LoadedTarget, options: LoadOptions) -> tuple[Model, TokenizerWrapper]:
    """Do the last step of `load`: read the tokenizer, add the drafter and the stored replies, and warm up."""
    tokenizer = read_tokenizer(loaded.model.folder, loaded.config, _tokenizer_config(options))
    model = with_vision(loaded.model, loaded.config, tokenizer)
    model = add_drafter(model, tokenizer, loaded.cards, options)
    model = with_stored_replies(model, tokenizer, bool(options.learn))
    warm_up(model)
    if os.path.isabs(origin := canonical_name(model.name)):  # A hub id was recorded when it was fetched.
        remember_use(origin)
    return model, tokenizer


def _tokenizer_config(options: LoadOptions) -> Config:
    return {"trust_remote_code": options.trust_remote_code, **(options.tokenizer_config or {})}


def _as_text(name: Name) -> str | None:
    return fspath(name) if isinstance(name, PathLike) else name


def _check_options(options: LoadOptions) -> None:
    for what, name in (("model", options.name), ("drafter", options.drafter), ("weaver", options.weaver)):
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(f"The {what} must be a name, a hub id or a path, not {name!r}.")
    if options.bits not in (None, 4, 8):
        raise ArgumentError(f"bits must be 4 or 8, not {options.bits!r}. Leave it out to use the model as stored.")
    if not isinstance(options.learn, bool | None):
        raise ArgumentError(f"learn must be True or False, not {options.learn!r}.")
    check_backend(options.backend, options.exact)
