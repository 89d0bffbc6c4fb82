"""Compiles, checks and races the kernels on this Mac. It does so only when it is told to, and never during a round."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import NamedTuple, cast

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import (
    CORRECT,
    FAILED,
    WRONG,
    AutotuneResult,
    KernelWrong,
    Timer,
    require_same_outputs,
    time_in_turns,
)
from mlx_spec.kernels.metal.dispatcher import (
    ExpertsLayer,
    KernelCase,
    KernelSelector,
    MatmulLayer,
    RacedLayer,
    Variants,
)
from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary, sources_digest
from mlx_spec.kernels.metal.records import read_results, read_switched_off, results_path, write_results
from mlx_spec.kernels.metal.selection import Choice, Selection, UnsavedFailure
from mlx_spec.kernels.metal.workloads import WORKLOADS, check_case
from mlx_spec.kernels.metal.workloads.base import CHECK_LIMITS, RACE_LIMITS, Workload, WorkloadLimits
from mlx_spec.kernels.metal.workloads.experts import experts_race
from mlx_spec.kernels.metal.workloads.linear import matmul_race, rotating_matrices
from mlx_spec.kernels.stream import engine_stream, give_way
from mlx_spec.progress import progress_bar

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60  # after an error that may go away, such as a lack of memory
OFTEN = 100  # A kind of call is raced between replies once it has been made this many times.


class _TuningTask(NamedTuple):
    """One step of the autotuner's work. It takes about a second at most."""

    description: str
    run: Callable[[], None]


@dataclass
class _TrialSelector(KernelSelector):
    """Selects `tried` in place of the other variants of its kernel, and lets its errors through.

    Without a `tried` case it gives a matmul's real fallback, in which other kernels do the rotations.
    """

    tried: KernelCase | None
    selection: Selection

    def __post_init__(self) -> None:
        self.allows_tiles = self.tried is not None and self.tried.is_tiled

    def choose(self, variants: Variants) -> KernelCase | None:
        if self.tried is None:
            is_ready = variants[0].kernel == "rotate" and check_case(variants[0]) in self.selection.ready
            return variants[0] if is_ready else None
        for case in variants:
            if case.kernel == self.tried.kernel and case.variant == self.tried.variant:
                return case
        return None


class Autotuner(KernelSelector):
    """Selects a kernel only if it has compiled and has passed its check, and unless it has lost a race.

    The results are saved, and hold until the chip, macOS, MLX or the kernels' sources change.

    Args:
        library: Compiles and launches the kernels.
        chip: The GPU on which they run.
        limits: Bounds on the size of the races.
        timer: Times the workloads of a race.
    """

    def __init__(
        self, library: MetalLibrary, chip: Chip, limits: WorkloadLimits = RACE_LIMITS, timer: Timer = time_in_turns
    ) -> None:
        library.may_compile = False
        self.library = library
        self.chip = chip
        self.timer = timer
        self._limits = limits
        self._environment = {**asdict(chip), "mlx": version("mlx"), "sources": sources_digest()}
        self._path = results_path(self._environment)
        self._selection = Selection(read_switched_off(), read_results(self._path))
        self._warned_kernels: set[str] = set()

    def backend(self, dtype: mx.Dtype, precise: bool = False, exact: bool = False) -> MetalBackend:
        """Return a backend whose kernels this autotuner selects."""
        backend = MetalBackend(self.library, self, self.chip, dtype, precise, exact)
        backend.setup = repr((self._environment, sorted(self._selection.switched_off)))
        return backend

    def choose(self, variants: Variants) -> KernelCase | None:
        choice = self._selection.choices.get(variants) or self._selection.add(variants)
        if self.library.is_dry_run:
            return None
        choice.calls += 1
        if not variants[0].is_exact:
            return None if self.library.is_stalled else choice.selected
        # The exact mode has no fallback. So it goes on after a stall, and cannot wait for the end of a reply.
        if choice.selected is None and self._selection.usable(choice):
            self._run(self._check_task(choice.default))
        return choice.selected

    def add_layer(self, variants: Variants, layer: RacedLayer, is_urgent: bool) -> None:
        choice = self._selection.choices.get(variants) or self._selection.add(variants, is_matmul=True)
        choice.layers.add(layer)
        if is_urgent:
            self._selection.candidates[choice] = None
        self._selection.has_changed = True

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        """Stop using a kernel at this case: for a while, or for the rest of the process if the error is permanent."""
        retry_at = math.inf if error.is_permanent else time.monotonic() + RETRY_SECONDS
        self._selection.failures[case] = UnsavedFailure(AutotuneResult(FAILED, str(error)), retry_at)
        self._selection.update()
        self._warn_once(case.kernel, str(error))

    def prepare(self, thoroughly: bool = False) -> None:
        selection = self._selection
        if thoroughly or selection.has_changed or selection.failures or self.library.is_stalled:
            selection.update()
            self._run_all(lambda choice: thoroughly or choice.is_urgent)
            selection.has_changed = False

    def tune_once(self) -> bool:
        self._selection.update()
        tasks = self._tasks(lambda choice: choice.is_urgent or (choice.calls >= OFTEN and choice.has_rivals))
        if tasks:
            self._run(tasks[0])
        return bool(tasks)

    def forget(self) -> None:
        """Delete all results, the saved ones too, so that each case is checked and raced again."""
        self._selection.results.clear()
        self._selection.failures.clear()
        self._selection.ready.clear()
        self._selection.update()
        self._save()

    def results(self, only_asked_for: bool = False) -> dict[KernelCase, AutotuneResult]:
        """Return the results of all cases so far, including the failures that only this process knows of.

        With `only_asked_for`, the saved results for models that this process has not run are left out.
        """
        selection = self._selection
        results = selection.results | {case: failure.result for case, failure in selection.failures.items()}
        if not only_asked_for:
            return results
        asked = {case for variants in selection.choices for case in variants}
        asked |= {check_case(case) for case in asked}
        return {case: result for case, result in results.items() if case in asked}

    def _tasks(self, should_race: Callable[[Choice], bool]) -> list[_TuningTask]:
        """Return the work that is missing, in the order in which it should be done."""
        selection = self._selection
        selection.pick_urgent()
        choices = [choice for choice in selection.choices.values() if choice.is_in_use]
        layers = selection.layers_to_untile()
        if self.library.is_stalled:
            choices = [choice for choice in choices if choice.default.is_exact]
            slowed = (choice for choice in selection.choices.values() if not choice.default.is_exact)
            layers = list({layer for choice in slowed for layer in choice.tiled_layers})
        if layers:
            return [_TuningTask("Putting the weights back into MLX's layout", partial(_leave_tiles, layers))]

        races = [choice for choice in choices if should_race(choice) and selection.needs_race(choice)]
        needed = [case for choice in races for case in selection.usable(choice)]
        needed += [case for choice in choices for case in selection.ranked(choice)[:1]]
        by_check = {check_case(case): case for case in needed if check_case(case) not in selection.ready}
        tasks = [self._check_task(case) for case in by_check.values()]
        for choice in races:
            description = f"Timing the {choice.default.kernel} kernel (once for this Mac)"
            tasks.append(_TuningTask(description, partial(self._race, choice)))
        return tasks

    def _check_task(self, case: KernelCase) -> _TuningTask:
        small = check_case(case)
        description = f"Compiling and checking the {case.kernel} kernel (once for this Mac)"
        if small in self._selection.results:
            description = f"Loading the {case.kernel} kernel"
        return _TuningTask(description, partial(self._check, small))

    def _run_all(self, should_race: Callable[[Choice], bool]) -> None:
        tasks = self._tasks(should_race)
        if not tasks:
            return
        with progress_bar() as bar:
            shown = bar.add_task("")
            done = 0
            while tasks:  # What a task finds can add tasks, or make some needless.
                bar.update(shown, description=tasks[0].description, completed=done, total=done + len(tasks))
                self._run(tasks[0])
                done += 1
                give_way()
                tasks = self._tasks(should_race)

    def _run(self, task: _TuningTask) -> None:
        results_before = dict(self._selection.results)
        with engine_stream():  # No other thread may take a turn within a check or a race.
            task.run()
        self._selection.update()
        if self._selection.results != results_before:
            self._save()
            mx.clear_cache()

    def _check(self, case: KernelCase) -> None:
        """Compile a check case's kernels by running them. Unless that was done before, compare their outputs too."""
        build = WORKLOADS[case.kernel]
        with self._noting_faults([case]), self.library.checking():
            kernel = build(self._trial_backend(case, case), CHECK_LIMITS, **case.workload_shape)
            if case in self._selection.results:
                mx.eval(kernel(1))
            else:
                self._compare(kernel, build(Backend(case.dtype), CHECK_LIMITS, **case.workload_shape), case)
                self._selection.results[case] = AutotuneResult(CORRECT)
            self._selection.ready.add(case)

    def _race(self, choice: Choice) -> None:
        """Time all variants of a choice and their reference implementation in one race."""
        variants = self._selection.usable(choice)
        with self._noting_faults(variants):
            build = self._race_builder(choice)
            reference = build(None)
            kernels = {}
            for case in variants:
                with self._noting_faults([case]):
                    kernel = build(case)
                    self._compare(kernel, reference, case)  # The check was small, and a fault may need the real size.
                    kernels[case] = kernel
            reference_seconds, *seconds = self.timer([reference, *kernels.values()])
            for case, own_seconds in zip(kernels, seconds, strict=True):
                self._selection.results[case] = AutotuneResult.of_race(own_seconds, reference_seconds)

    def _race_builder(self, choice: Choice) -> Callable[[KernelCase | None], Workload]:
        """Return a function that builds the workload with one variant, or without any."""
        default = choice.default
        shape = default.workload_shape
        if choice.is_matmul and default.kernel == "experts":
            specs = [cast(ExpertsLayer, layer).spec for layer in choice.own_layers[: self._limits.layers]]
            return lambda case: experts_race(self._trial_backend(case, default), specs, default.rows)
        if choice.is_matmul:
            matrices = rotating_matrices(cast("list[MatmulLayer]", choice.own_layers), self._limits)
            return lambda case: matmul_race(self._trial_backend(case, default), matrices, **shape)

        def build(case: KernelCase | None) -> Workload:
            backend = Backend(default.dtype) if case is None else self._trial_backend(case, default)
            return WORKLOADS[default.kernel](backend, self._limits, **shape)

        return build

    def _trial_backend(self, tried: KernelCase | None, like: KernelCase) -> MetalBackend:
        selector = _TrialSelector(tried, self._selection)
        return MetalBackend(self.library, selector, self.chip, like.dtype, exact=like.is_exact)

    def _compare(self, kernel: Workload, reference: Workload, case: KernelCase) -> None:
        require_same_outputs(kernel, reference, case.dtype)

    @contextmanager
    def _noting_faults(self, cases: list[KernelCase]) -> Iterator[None]:
        """Make a fault in the block the result of `cases`, and go on."""
        try:
            yield
        except KernelWrong as error:
            self._add_fault(cases, AutotuneResult(WRONG, str(error)))
        except (KernelFailed, RuntimeError) as error:
            # A RuntimeError did not come from a kernel's first launch. For example, there was no memory for the inputs.
            failure = error if isinstance(error, KernelFailed) else KernelFailed("autotuning", error)
            if failure.is_permanent:
                self._add_fault(cases, AutotuneResult(FAILED, str(failure)))
            else:
                for case in cases:
                    self.record_failure(case, failure)

    def _add_fault(self, cases: list[KernelCase], result: AutotuneResult) -> None:
        for case in cases:
            self._selection.results[case] = result
            self._warn_once(case.kernel, result.detail)

    def _save(self) -> None:
        # If the cache folder is read-only, the only cost is that each process autotunes again.
        with suppress(MlxSpecError):
            write_results(self._path, self._environment, self._selection.results)

    def _warn_once(self, kernel: str, detail: str) -> None:
        if kernel not in self._warned_kernels:
            self._warned_kernels.add(kernel)
            logger.warning(
                f"MLX's built-in operations replace our {kernel} kernel ({detail}). Run `mlx-spec doctor` for a report."
            )


def _leave_tiles(layers: list[MatmulLayer]) -> None:
    for layer in layers:
        layer.leave_tiles()
    mx.clear_cache()
