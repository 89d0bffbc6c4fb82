"""What `load` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlx_spec.checkpoints.target import activation_dtype, context_length, read_target, text_config
from mlx_spec.drafters.proposal import Speculator
from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.engine.protocols import Target, TreeTarget
from mlx_spec.engine.tree_size.policy import PolicyHistory
from mlx_spec.errors import ArgumentError
from mlx_spec.files import files_identity
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.select import select_backend
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.targets.build import build_target

PADDING = 1024  # by which the vocabularies of one family's models may differ


@dataclass(frozen=True, eq=False)
class Model:
    """Its weights never change, so it is shared freely between replies and threads."""

    name: str
    folder: Path
    vocab_size: int
    context_length: int | None
    target: Target = field(repr=False)
    speculator: Speculator | None = field(default=None, repr=False)
    drafter: str | None = None  # where it came from
    weaver: str | None = None
    drafter_path: Path | None = field(default=None, repr=False)  # and where it lies
    weaver_path: Path | None = field(default=None, repr=False)
    has_own_caches: bool = field(default=True, repr=False)  # so that mlx-lm would ignore max_kv_size
    variant: str = field(default="", repr=False)  # describes the adapter and the overrides of the config, if any
    experience: PolicyHistory = field(default_factory=PolicyHistory, init=False, repr=False)

    @property
    def backend(self) -> str:
        return self.target.backend.name

    def make_cache(self) -> list[Any]:
        """An empty `prompt_cache`. mlx-lm's `make_prompt_cache(model)` calls this."""
        return self.target.make_prompt_cache()

    def drafted_by(self, small: "Model") -> SmallModelDrafter:
        if not isinstance(self.target, TreeTarget) or not isinstance(small.target, TreeTarget):
            plain = small if isinstance(self.target, TreeTarget) else self
            raise ArgumentError(f"{plain.name} can only decode plainly, so it cannot draft or be drafted for.")
        if abs(small.vocab_size - self.vocab_size) > min(PADDING, self.vocab_size // 20):
            raise ArgumentError(f"{small.name} has another vocabulary than {self.name}. Use one of the same family.")
        return SmallModelDrafter(small.target, self.vocab_size)


def open_model(
    name: str,
    folder: Path,
    backend: str,
    precise: bool,
    build: Callable[[Any, Backend], Target] = build_target,
    **reading: Any,
) -> tuple[Model, dict[str, Any]]:
    """The model in `folder`, without a drafter, and its config. `reading` goes to `read_target`."""
    with engine_stream():
        stock, config = read_target(folder, **reading)
        has_own_caches = hasattr(stock, "make_cache")
        target = build(stock, select_backend(backend, activation_dtype(stock), precise))
    vocab_size = getattr(target, "vocab_size", None) or text_config(config).get("vocab_size") or 2**31
    model = Model(name, folder, vocab_size, context_length(config), target, has_own_caches=has_own_caches)
    return replace(model, variant=_variant(reading.get("adapter_path"), reading.get("model_config"))), config


def _variant(adapter_path: str | None, model_config: dict[str, Any] | None) -> str:
    adapter = "" if adapter_path is None else files_identity(Path(adapter_path))
    return adapter + (repr(sorted(model_config.items())) if model_config else "")
