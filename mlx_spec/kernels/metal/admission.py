"""A kernel is used only if, on this Mac, it compiles, matches its twin, and is faster."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, read_record, write_record
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import KernelFailed, Library
from mlx_spec.kernels.metal.trials import TRIALS, Sizes, Trial
from mlx_spec.progress import progress_bar

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ADMITTED, SLOWER, WRONG, FAILED = "admitted", "slower", "wrong", "failed"
# Relative to the largest value. M5 multiplies float32 with ten bits of mantissa.
TOLERANCES = {mx.float32: 0.005, mx.float16: 0.01, mx.bfloat16: 0.05}
HEATS = 5


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""
    milliseconds: float | None = None
    twin_milliseconds: float | None = None


@dataclass(frozen=True)
class _OnTrial:
    name: str

    def admits(self, name: str, dtype: mx.Dtype) -> bool:
        return name == self.name

    def record_failure(self, name: str, dtype: mx.Dtype, error: KernelFailed) -> None:
        raise error


def seconds(trial: Trial) -> float:
    started = time.perf_counter()
    mx.eval(trial())
    return time.perf_counter() - started


def _switches_path() -> Path:
    return cache_folder() / "kernels" / "switched-off.json"


def switched_off() -> set[str]:
    """Unlike the verdicts, the user's switches outlast an upgrade."""
    return set(read_record(_switches_path(), FORMAT_VERSION).get("kernels", ()))


def switch(off: set[str]) -> None:
    write_record(_switches_path(), FORMAT_VERSION, {"kernels": sorted(off)})


@dataclass
class Admission:
    library: Library
    chip: Chip
    sizes: Sizes = field(default_factory=Sizes)
    clock: Callable[[Trial], float] = seconds

    def __post_init__(self) -> None:
        self.identity = {**asdict(self.chip), "mlx": version("mlx"), "mlx_spec": version("mlx-spec")}
        digest = hashlib.sha256(repr(self.identity).encode()).hexdigest()[:16]
        self._path, self._off = cache_folder() / "kernels" / f"{digest}.json", switched_off()
        self._verdicts: dict[tuple[str, mx.Dtype], Verdict] = {}
        with suppress(TypeError, KeyError, AttributeError):  # a damaged record is made again
            for entry in read_record(self._path, FORMAT_VERSION).get("verdicts", ()):
                self._verdicts[entry["kernel"], getattr(mx, entry["dtype"])] = Verdict(**entry["verdict"])

    def backend(self, dtype: mx.Dtype, precise: bool = False) -> MetalBackend:
        return MetalBackend(self.library, self, self.chip, dtype, precise)

    def admits(self, name: str, dtype: mx.Dtype) -> bool:
        return name not in self._off and self.verdict(name, dtype).outcome == ADMITTED

    def verdict(self, name: str, dtype: mx.Dtype) -> Verdict:
        if (name, dtype) not in self._verdicts:
            with progress_bar() as bar:
                bar.add_task(f"Trying our {name} kernel on this Mac, once", total=1)
                verdict = self._judge(name, dtype)
            self._record(name, dtype, verdict)
            mx.clear_cache()
        return self._verdicts[name, dtype]

    def record_failure(self, name: str, dtype: mx.Dtype, error: KernelFailed) -> None:
        self._record(name, dtype, Verdict(FAILED, str(error)))

    def forget(self) -> None:
        self._verdicts.clear()

    def entries(self) -> list[dict[str, Any]]:
        verdicts = self._verdicts.items()
        return [{"kernel": n, "dtype": str(d).rpartition(".")[2], "verdict": asdict(v)} for (n, d), v in verdicts]

    def _record(self, name: str, dtype: mx.Dtype, verdict: Verdict) -> None:
        self._verdicts[name, dtype] = verdict
        if verdict.outcome in (WRONG, FAILED):
            logger.warning(f"MLX's own operations replace our {name} kernel ({verdict.detail}). See `mlx-spec doctor`.")
        with suppress(MlxSpecError):  # a read-only cache costs the trials at each start, and no more
            write_record(self._path, FORMAT_VERSION, {**self.identity, "verdicts": self.entries()})

    def _judge(self, name: str, dtype: mx.Dtype) -> Verdict:
        backends = MetalBackend(self.library, _OnTrial(name), self.chip, dtype), Backend(dtype)
        ours, twin = (TRIALS[name](backend, self.sizes) for backend in backends)
        try:
            results = ours()
        except KernelFailed as error:
            return Verdict(FAILED, str(error))
        for result, expected in zip(results, twin(), strict=True):
            tolerance = TOLERANCES[dtype] if mx.issubdtype(expected.dtype, mx.floating) else 0
            difference = (
                mx.abs(result.astype(mx.float32) - expected) / mx.maximum(mx.abs(expected).max(), 1e-9)
            ).astype(mx.float32)
            if not (difference <= tolerance).all():
                return Verdict(WRONG, f"it differs from its twin by {difference.max().item():.2g}")
        heats = [(self.clock(ours), self.clock(twin)) for _ in range(HEATS)]
        best, twin_best = (1000 * min(times) for times in zip(*heats, strict=True))
        return Verdict(ADMITTED if best < twin_best else SLOWER, "", round(best, 3), round(twin_best, 3))
