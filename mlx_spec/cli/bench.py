"""`mlx-spec bench`."""

import json
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from mlx_spec.cli import options
from mlx_spec.cli.terminal import describe, note


def bench(
    prompts: options.Prompts = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first so many prompts of each file.")] = None,
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=2, help="The longest reply.")] = 256,
    mlx_lm: Annotated[bool, Option(help="Measure mlx-lm too, which loads the weights a second time.")] = True,
    as_json: options.Json = False,
    model: options.Model = None,
    revision: options.Revision = None,
    bits: options.Bits = None,
    backend: options.Backend = "auto",
    precise: options.Precise = False,
    trust_remote_code: options.TrustRemoteCode = False,
    drafter: options.Drafter = "auto",
    weaver: options.Weaver = "auto",
    lookup: options.Lookup = True,
    tree_size: Annotated[
        list[str] | None,
        Option(help="Of the drafted arm. Repeat it for several arms.", rich_help_panel=options.DRAFTING),
    ] = None,
) -> None:
    """Measure mlx-lm, our plain decoding and our drafted decoding, side by side."""
    flags = dict(locals())
    from mlx_spec.benchmark.arms import Arm, OurArm, StockArm
    from mlx_spec.benchmark.compare import compare
    from mlx_spec.benchmark.prompts import BUILT_IN
    from mlx_spec.chat.prompt_files import read_prompts

    sizes = dict.fromkeys(map(options.parse_tree_size, tree_size or ["auto"]))
    chosen = [prompt for path in prompts or () for prompt in read_prompts(path)[:limit]] or BUILT_IN[:limit]
    loaded, tokenizer = options.load_model(flags)
    arms: list[Arm] = [OurArm("drafted" if s == "auto" else f"drafted, {s} nodes", loaded, tokenizer, s) for s in sizes]
    if mlx_lm:
        arms.append(StockArm(loaded, tokenizer, trust_remote_code))
    note(describe(loaded))
    report = compare(OurArm("plain", loaded, tokenizer, 1), arms, chosen, max_tokens)
    if as_json:
        print(json.dumps(report))
        return
    Console().print(_table(report["rows"]))
    note(
        f"Looping replies left out: {report['looping_replies_left_out']}. "
        f"Load at the start: {report['machine']['load_at_start']:.1f} on {report['machine']['cores']} cores."
    )


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table("prompts", "arm", box=None)
    for title in ("tok/s", "vs plain", "tokens/pass", "same text"):
        table.add_column(title, justify="right")
    for row in rows:
        gap = "" if row["largest_logit_gap"] is None else f" (logit gap {row['largest_logit_gap']:.2f})"
        table.add_row(
            Text(row["category"]),
            row["arm"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['speedup']:.3g}x",
            f"{row['tokens_per_pass']:.2f}",
            f"{row['same_text']}/{row['replies']}{gap}",
        )
    return table
