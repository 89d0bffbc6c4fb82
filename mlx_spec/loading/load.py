"""`load`: from a name to a model that is ready to run."""

from os import PathLike, fspath
from typing import Any

from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.memory import set_memory_limits
from mlx_spec.kernels.select import check_backend
from mlx_spec.loading.drafter import DrafterOptions
from mlx_spec.loading.warm_up import warm_up
from mlx_spec.model import Model, open_model
from mlx_spec.zoo.targets import locate_target

Name = str | PathLike[str] | None


def load(
    path_or_hf_repo: Name = None,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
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
) -> tuple[Any, ...]:
    """Return `(model, tokenizer)`, and the config too with `return_config`. The first arguments are mlx-lm's.

    Args:
        path_or_hf_repo: A zoo name, a hub id or a folder. If omitted, the best default for this machine.
        lazy: Has no effect: weights are packed for the kernels as they load.
        drafter: A hub id or a folder, of a drafter or a small model; None for none; "auto" for the model's own.
        weaver: A hub id, a folder or a file; None for none; "auto" for the one that goes with the drafter.
        lookup: Also propose text copied from the context.
        bits: 4 or 8 quantises an unquantised model once, and keeps the result. Zoo names are 4-bit.
        backend: "auto", "metal" or "cpu" for our kernels, or "mlx" for MLX's own operations.
        precise: Keep activations in float32 and the drafter unquantised.

    Raises:
        MlxSpecError: If something cannot be found, downloaded or used.
    """
    loaded = load_with(
        path_or_hf_repo,
        drafter=drafter,
        weaver=weaver,
        lookup=lookup,
        bits=bits,
        backend=backend,
        precise=precise,
        revision=revision,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
        tokenizer_config=tokenizer_config,
        model_config=model_config,
    )
    return loaded if return_config else loaded[:2]


def load_with(
    name: Name,
    *,
    drafter: Name,
    weaver: Name,
    lookup: bool,
    bits: int | None,
    backend: str,
    precise: bool,
    revision: str | None,
    adapter_path: str | None,
    trust_remote_code: bool,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    template_variables: dict[str, Any] | None = None,
) -> tuple[Model, Any, dict[str, Any]]:
    """Do the work of `load`. A caller that knows the `template_variables` of its replies has drafters probed so."""
    name = _name("model", name)
    choice = DrafterOptions(_name("drafter", drafter), _name("weaver", weaver), lookup, precise, template_variables)
    if bits not in (None, 4, 8):
        raise ArgumentError(f"bits must be 4 or 8, not {bits!r}. Leave it out to use the model as it is stored.")
    check_backend(backend)
    located = locate_target(name, revision, bits, trust_remote_code)
    set_memory_limits()
    reading: dict[str, Any] = {
        "model_config": model_config,
        "adapter_path": adapter_path,
        "trust_remote_code": trust_remote_code,
    }
    model, config = open_model(located.name, located.folder, backend, precise, **reading)
    options = {"trust_remote_code": trust_remote_code, **(tokenizer_config or {})}
    tokenizer = read_tokenizer(located.folder, config, options)
    model = choice.apply(model, tokenizer, located.cards)
    warm_up(model)
    return model, tokenizer, config


def _name(what: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str | PathLike) and fspath(value)):
        raise ArgumentError(f"The {what} must be a name, a hub id or a path, not {value!r}.")
    return None if value is None else fspath(value)
