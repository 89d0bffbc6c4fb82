"""`mlx-spec doctor`."""

import json
import platform
from importlib.metadata import version
from typing import Annotated, Any

from typer import Option

from mlx_spec.cli import options
from mlx_spec.errors import ArgumentError


def doctor(
    disable: Annotated[list[str] | None, Option(help="Switch a Metal kernel off, for good. May be repeated.")] = None,
    enable: Annotated[list[str] | None, Option(help="Undo --disable.")] = None,
    recheck: Annotated[bool, Option("--recheck", help="Forget the verdicts, and run the trials again.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check and time the kernels on this machine, and print a report for a bug."""
    from mlx_spec.kernels.metal.admission import switch, switched_off
    from mlx_spec.kernels.metal.trials import TRIALS

    off, on = set(disable or ()), set(enable or ())
    if unknown := (off | on) - set(TRIALS):
        raise ArgumentError(f"There is no kernel {min(unknown)!r}. Choose among: {', '.join(TRIALS)}.")
    if off or on:
        switch((switched_off() | off) - on)
    report = {**_machine(), "switched_off": sorted(switched_off()), **_kernels(recheck)}
    if as_json:
        print(json.dumps(report))
        return
    verdicts = report.pop("verdicts", [])
    for name, value in report.items():
        print(f"{name.replace('_', ' '):<16}{', '.join(value) or 'none' if isinstance(value, list) else value}")
    for entry in verdicts:
        verdict = entry["verdict"]
        times = verdict["milliseconds"], verdict["twin_milliseconds"]
        detail = verdict["detail"] or "{:.2f} ms, twin {:.2f} ms".format(*times)
        print(f"{entry['kernel']:<16}{entry['dtype']:<10}{verdict['outcome']:<10}{detail}")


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


def _kernels(recheck: bool) -> dict[str, Any]:
    import mlx.core as mx

    from mlx_spec.kernels import select
    from mlx_spec.kernels.cpu.library import KernelsUnavailable, runnable_builds, usable_cores
    from mlx_spec.kernels.metal.admission import switched_off
    from mlx_spec.kernels.metal.trials import TRIALS
    from mlx_spec.kernels.stream import engine_stream

    if not select.has_metal():
        try:
            return {"backend": "cpu", "cpu_kernels": list(runnable_builds())[-1], "cores": usable_cores()}
        except KernelsUnavailable as error:
            return {"backend": "mlx", "cpu_kernels": f"none: {error}"}
    admission = select.metal_admission()
    if recheck:
        admission.forget()
    trials = [(name, dtype) for name in TRIALS for dtype in (mx.bfloat16, mx.float16, mx.float32)]
    with engine_stream():
        for name, dtype in trials:
            if name not in switched_off():
                admission.verdict(name, dtype)
    verdicts = sorted(admission.entries(), key=lambda entry: (entry["kernel"], entry["dtype"]))
    return {"backend": "metal", "tensor_ops": admission.chip.has_tensor_operations, "verdicts": verdicts}
