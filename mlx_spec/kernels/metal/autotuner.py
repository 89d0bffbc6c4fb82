"""A kernel is used for a shape only if, on this Mac, it compiles, matches its twin and is faster at that shape."""

import hashlib
import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, read_record, write_record
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import ADMITTED, FAILED, SLOWER, WRONG, AutotuneResult, Clock, race, seconds
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary, sources_digest
from mlx_spec.kernels.metal.workloads import TRIALS, Limits
from mlx_spec.progress import spinner

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RETRY_SECONDS = 60  # after an error that may pass


class _Failure(NamedTuple):
    """A failure that is kept in memory only, because it says too little about later processes."""

    verdict: AutotuneResult
    retry_at: float  # by `time.monotonic`


@dataclass(frozen=True)
class _OnTrial:
    kernel: str

    def admits(self, case: KernelCase) -> bool:
        return case.kernel == self.kernel

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        raise error


def _switches_path() -> Path:
    return cache_folder() / "kernels" / "switched-off.json"


def switched_off() -> set[str]:
    """Unlike the verdicts, the user's switches outlast an upgrade."""
    return set(read_record(_switches_path(), FORMAT_VERSION).get("kernels", ()))


def switch(off: set[str]) -> None:
    write_record(_switches_path(), FORMAT_VERSION, {"kernels": sorted(off)})


def read_verdicts(path: Path) -> dict[KernelCase, AutotuneResult]:
    """Return the verdicts in a record. A damaged record has none, so it is made again."""
    verdicts = {}
    with suppress(TypeError, KeyError, AttributeError):
        for entry in read_record(path, FORMAT_VERSION).get("verdicts", ()):
            case = KernelCase.of(entry["kernel"], getattr(mx, entry["dtype"]), **entry.get("shape", {}))
            verdicts[case] = AutotuneResult(**entry["verdict"])
    return verdicts


def as_entry(case: KernelCase, verdict: AutotuneResult) -> dict[str, Any]:
    """Return a verdict as it stands in a record, and in the report of `mlx-spec doctor`."""
    dtype = str(case.dtype).rpartition(".")[2]
    return {"kernel": case.kernel, "dtype": dtype, "shape": dict(case.shape), "verdict": asdict(verdict)}


@dataclass
class Autotuner:
    library: MetalLibrary
    chip: Chip
    limits: Limits = field(default_factory=Limits)
    clock: Clock = seconds

    def __post_init__(self) -> None:
        versions = {"mlx": version("mlx"), "mlx_spec": version("mlx-spec"), "sources": sources_digest()}
        self.identity = {**asdict(self.chip), **versions}
        digest = hashlib.sha256(repr(self.identity).encode()).hexdigest()[:16]
        self._path = cache_folder() / "kernels" / f"{digest}.json"
        self._off = switched_off()
        self._verdicts = read_verdicts(self._path)
        self._failures: dict[KernelCase, _Failure] = {}
        self._warned: set[str] = set()

    def backend(self, dtype: mx.Dtype, precise: bool = False) -> MetalBackend:
        backend = MetalBackend(self.library, self, self.chip, dtype, precise)
        backend.setup = repr((self.identity, sorted(self._off)))
        return backend

    def admits(self, case: KernelCase) -> bool:
        if case.kernel in self._off or self.library.is_stalled:
            return False
        return self.verdict(case).outcome == ADMITTED

    def verdict(self, case: KernelCase) -> AutotuneResult:
        """Return the verdict on a case. Its trial runs now if it has not run yet."""
        if (failure := self._failures.get(case)) is not None:
            if time.monotonic() < failure.retry_at:
                return failure.verdict
            del self._failures[case]
        if (verdict := self._verdicts.get(case)) is not None:
            return verdict
        try:
            verdict = self._judge(case)
        except KernelFailed as error:
            if not error.is_lasting:
                self.record_failure(case, error)
                return self._failures[case].verdict
            verdict = AutotuneResult(FAILED, str(error))
        self._save(case, verdict)
        return verdict

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        """Use the twin for a while, or for the rest of the process if the error would come again."""
        retry_at = math.inf if error.is_lasting else time.monotonic() + RETRY_SECONDS
        self._failures[case] = _Failure(AutotuneResult(FAILED, str(error)), retry_at)
        self._warn(case, str(error))

    def forget(self) -> None:
        self._verdicts.clear()
        self._failures.clear()
        self._write()

    def verdicts(self) -> dict[KernelCase, AutotuneResult]:
        """Return all that is known, with the failures of this process."""
        return {**self._verdicts, **{case: failure.verdict for case, failure in self._failures.items()}}

    def _save(self, case: KernelCase, verdict: AutotuneResult) -> None:
        self._verdicts[case] = verdict
        if verdict.outcome in (WRONG, FAILED):
            self._warn(case, verdict.detail)
        elif verdict.outcome == SLOWER:
            logger.info(f"Our {case.kernel} kernel does not beat MLX's own operations at {dict(case.shape)}.")
        self._write()

    def _write(self) -> None:
        entries = [as_entry(case, verdict) for case, verdict in self._verdicts.items()]
        with suppress(MlxSpecError):  # a read-only cache costs the trials at each start, and no more
            write_record(self._path, FORMAT_VERSION, {**self.identity, "verdicts": entries})

    def _warn(self, case: KernelCase, detail: str) -> None:
        if case.kernel not in self._warned:
            self._warned.add(case.kernel)
            logger.warning(f"MLX's own operations replace our {case.kernel} kernel ({detail}). See `mlx-spec doctor`.")

    def _judge(self, case: KernelCase) -> AutotuneResult:
        self.library.trials += 1
        backends = MetalBackend(self.library, _OnTrial(case.kernel), self.chip, case.dtype), Backend(case.dtype)
        try:
            with spinner(f"Trying our {case.kernel} kernel on this Mac, once"):
                ours, twin = (TRIALS[case.kernel](backend, self.limits, **dict(case.shape)) for backend in backends)
                return race(ours, twin, case.dtype, self.clock)
        except RuntimeError as error:  # not at a first launch: for example, the trial's inputs found no memory
            raise KernelFailed("its trial", error) from error
        finally:
            mx.clear_cache()
