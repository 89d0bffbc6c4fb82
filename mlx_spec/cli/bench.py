"""`mlx-spec bench`."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from mlx_spec.cli import flags as options
from mlx_spec.cli.loading import load_model
from mlx_spec.cli.terminal import describe, note, printable
from mlx_spec.errors import ArgumentError

ARMS = ("mlx-lm", "lookup", "chain", "tree", "weaver", "drafted")
BUILT_IN_SECONDS = 165  # after which no further built-in prompt is begun


@options.taking(options.MODEL, options.DRAFTER)
def bench(
    prompts: options.Prompts = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first so many prompts of each file.")] = None,
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=2, help="The longest reply.")] = 256,
    temp: Annotated[float, Option(help="Temperature; 0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(help="Of the sampling.")] = 0,
    context: Annotated[int, Option(min=0, max=10**6, help="Tokens of an earlier turn before each prompt.")] = 0,
    arms: Annotated[str, Option(help="Those to measure beside plain decoding.")] = ",".join(ARMS),
    mlx_lm: Annotated[bool, Option(help="Measure mlx-lm too, which loads the weights a second time.")] = True,
    tree_size: Annotated[list[str] | None, Option(help="Of the drafted arms. Repeat it for several sizes.")] = None,
    out: Annotated[Path | None, Option(help="A folder for bench.json, bench.md and bench.svg.")] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Measure mlx-lm, our plain decoding and each way of drafting, side by side."""
    load, wanted = os.getloadavg()[0], {name.strip() for name in arms.split(",")} - {"plain"}
    if unknown := wanted - set(ARMS):
        raise ArgumentError(f"There is no arm {min(unknown)!r}. Choose among: {', '.join(ARMS)}.")
    import mlx.core as mx

    from mlx_spec.benchmark import report as reports
    from mlx_spec.benchmark.compare import compare
    from mlx_spec.benchmark.machine import describe_machine
    from mlx_spec.benchmark.prompts import BUILT_IN, with_context
    from mlx_spec.benchmark.runners import PLAIN, Arm, OurArm, StockArm, drafted_arms
    from mlx_spec.chat.prompt_files import read_prompts
    from mlx_spec.engine.checks import real_number
    from mlx_spec.files import check_writable

    sampling = {"temperature": real_number("--temp", temp, 0), "seed": seed}
    sizes = dict.fromkeys(map(options.parse_tree_size, tree_size or ["auto"]))
    chosen = [prompt for path in prompts or () for prompt in read_prompts(path)[:limit]] or BUILT_IN[:limit]
    if out is not None:
        check_writable(out)
    model, tokenizer = load_model({**flags, "draft_model": None})
    weights, small = mx.get_active_memory(), None
    if flags["draft_model"]:
        plainly = {"adapter_path": None, "revision": None, "bits": None, "drafter": "none", "draft_model": None}
        small, _ = load_model({**flags, **plainly, "model": flags["draft_model"]})
    plain = OurArm(PLAIN, model, tokenizer, 1, sampling, weights, keeps_context=context > 0)
    others: list[Arm] = [*drafted_arms(plain, wanted, list(sizes), small)]
    if mlx_lm and "mlx-lm" in wanted:
        reading = {name: flags[name] for name in ("adapter_path", "trust_remote_code")}
        others.append(StockArm("mlx-lm", [model], tokenizer, temp, **reading))
        others += [StockArm("mlx-lm, draft model", [model, small], tokenizer, temp, **reading)] if small else []
    note(describe(model))
    chosen = with_context(chosen, tokenizer, context) if context else chosen
    report = {
        "format_version": reports.FORMAT_VERSION,
        "machine": describe_machine(model, load),
        "model": model.name,
        **{name: getattr(model, name) for name in ("drafter", "weaver", "backend")},
        **{"max_tokens": max_tokens, "temperature": temp, "context": context},
        **compare(plain, others, chosen, max_tokens, math.inf if prompts else BUILT_IN_SECONDS),
    }
    if as_json:
        print(json.dumps(report))
    else:
        _print_tables(report)
    if out is not None:
        reports.write_report(out, report)


def _print_tables(report: dict[str, Any]) -> None:
    from mlx_spec.benchmark.report import TITLES, by_category, cells, remarks

    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for title in TITLES:
        table.add_column(
            title.replace("s/p", "s/\np").replace("y/", "y/\n"),
            justify="left" if title == "arm" else "right",
            overflow="fold",
        )
    for category, rows in by_category(report).items():
        table.add_row(Text(printable(category), "bold"))
        for row in rows:
            name, *figures = cells(row)
            table.add_row(f" {name}", *figures)
    Console().print(table)
    for remark in remarks(report):
        note(remark)
