"""`mlx-spec doctor`."""

import json
import platform
from importlib.metadata import version
from typing import Annotated, Any

from typer import Exit, Option

from mlx_spec.cli import options
from mlx_spec.cli.terminal import note
from mlx_spec.errors import ArgumentError

Entry = dict[str, Any]  # one verdict on a kernel


def doctor(
    disable: Annotated[list[str] | None, Option(help="Switch a Metal kernel off, for good. May be repeated.")] = None,
    enable: Annotated[list[str] | None, Option(help="Undo --disable.")] = None,
    recheck: Annotated[
        bool, Option("--recheck", help="Forget the verdicts on kernels and drafters, and run the trials again.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Exit with status 1 if a kernel fails or is wrong, or if there are none.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check and time the kernels on this machine, and print a report for a bug."""
    from mlx_spec.kernels.metal.autotuner import switch, switched_off
    from mlx_spec.kernels.metal.workloads import TRIALS

    off, on = set(disable or ()), set(enable or ())
    if unknown := (off | on) - set(TRIALS):
        raise ArgumentError(f"There is no kernel {min(unknown)!r}. Choose among: {', '.join(TRIALS)}.")
    if off or on:
        switch((switched_off() | off) - on)
    if recheck:
        from mlx_spec.loading.probe import forget_probes

        forget_probes()
    kernels, surveyed = _kernels(recheck)
    report = {**_machine(), "switched_off": sorted(switched_off()), **kernels}
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report, surveyed)
    if strict and (fault := _fault(report)):
        note(fault, "red")
        raise Exit(1)


def _is_faulty(entry: Entry) -> bool:
    from mlx_spec.kernels.metal.compare import FAILED, WRONG

    return entry["verdict"]["outcome"] in (FAILED, WRONG)


def _fault(report: dict[str, Any]) -> str | None:
    if report["backend"] == "mlx":
        return "None of our kernels can run on this machine."
    faulty = sorted({entry["kernel"] for entry in report.get("verdicts", ()) if _is_faulty(entry)})
    return f"These kernels failed or were wrong: {', '.join(faulty)}." if faulty else None


def _print_report(report: dict[str, Any], surveyed: list[Entry]) -> None:
    """A model adds a verdict for each of its shapes. Those are only counted, unless they are faults."""
    from mlx_spec.kernels.metal.compare import ADMITTED

    for name, value in report.items():
        if name != "verdicts":
            print(f"{name.replace('_', ' '):<16}{', '.join(value) or 'none' if isinstance(value, list) else value}")
    others = []
    for entry in report.get("verdicts", ()):
        verdict = entry["verdict"]
        if entry not in surveyed and not _is_faulty(entry):
            others.append(verdict["outcome"])
            continue
        times = verdict["milliseconds"], verdict["twin_milliseconds"]
        detail = verdict["detail"] or "{:.2f} ms, twin {:.2f} ms".format(*times)
        sizes = "".join(f", {name} {entry['shape'][name]}" for name in ("rows", "context") if name in entry["shape"])
        print(f"{entry['kernel']:<16}{entry['dtype']:<10}{verdict['outcome']:<10}{detail}{sizes}")
    if others:
        print(f"Your models have {len(others)} more shapes, and {others.count(ADMITTED)} are admitted. See --json.")


def _machine() -> dict[str, Any]:
    import mlx.core as mx

    from mlx_spec.files import cache_folder
    from mlx_spec.zoo.machine import GB, memory_bytes

    info = mx.device_info()
    return {
        **{package: version(package) for package in ("mlx-spec", "mlx", "mlx-lm")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{info.get('device_name')} ({info.get('architecture')})",
        "memory_gb": round(memory_bytes() / GB, 1),
        "cache": str(cache_folder()),
    }


def _kernels(recheck: bool) -> tuple[dict[str, Any], list[Entry]]:
    """Return the report's fields on the kernels, and those of its verdicts that do not depend on the user's models."""
    from mlx_spec.kernels import select
    from mlx_spec.kernels.cpu.library import KernelsUnavailable, runnable_builds, usable_cores
    from mlx_spec.kernels.metal.autotuner import as_entry
    from mlx_spec.kernels.metal.survey import survey_cases
    from mlx_spec.kernels.stream import engine_stream

    if not select.has_metal():
        try:
            return {"backend": "cpu", "cpu_kernels": list(runnable_builds())[-1], "cores": usable_cores()}, []
        except KernelsUnavailable as error:
            return {"backend": "mlx", "cpu_kernels": f"none: {error}"}, []
    admission = select.metal_autotuner()
    if recheck:
        admission.forget()
    with engine_stream():
        surveyed = [as_entry(case, admission.verdict(case)) for case in survey_cases(admission)]
    verdicts = [as_entry(case, verdict) for case, verdict in admission.verdicts().items()]
    verdicts.sort(key=lambda entry: (entry["kernel"], entry["dtype"]))
    return {"backend": "metal", "tensor_ops": admission.chip.has_tensor_operations, "verdicts": verdicts}, surveyed
