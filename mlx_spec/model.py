"""What `load` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_spec.drafters.speculator import Speculator
from mlx_spec.engine.protocols import Target


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable, and so shared freely between replies and threads."""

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

    @property
    def backend(self) -> str:
        return self.target.backend.name

    def make_cache(self) -> list[Any]:
        """An empty `prompt_cache`. mlx-lm's `make_prompt_cache(model)` calls this."""
        return self.target.make_prompt_cache()
