"""A benchmark's figures as cells of a table, and as files."""

from pathlib import Path
from typing import Any

from mlx_spec.benchmark.chart import chart
from mlx_spec.files import atomically, write_json

FORMAT_VERSION = 1
TITLES = ("arm", "tok/s", "vs plain", "first token", "tokens/pass", "draft/verify/rest", "peak GB", "same text")


def cells(row: dict[str, Any]) -> list[str]:
    draft, verify, wait, gap = (
        row[key] for key in ("draft_share", "verify_share", "first_token_seconds", "largest_logit_gap")
    )
    same = "" if row["same_text"] is None else f"{row['same_text']}/{row['replies']}"
    return [
        row["arm"],
        f"{row['tokens_per_second']:.1f}" + (f" ±{row['spread']:.0f}" if row["replies"] > 1 else ""),
        f"{row['speedup']:.2f}x",
        "" if wait is None else f"{wait:.2f} s",
        f"{row['tokens_per_pass']:.2f}",
        ""
        if draft is None
        else "/".join(f"{100 * share:.0f}" for share in (draft, verify, max(0, 1 - draft - verify))) + "%",
        f"{row['peak_memory_gb']:.2f}",
        same + ("" if gap is None else f" (logit gap {gap:.2f})"),
    ]


def by_category(report: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    names = dict.fromkeys(row["category"] for row in report["rows"])
    return {name: [row for row in report["rows"] if row["category"] == name] for name in names}


def heading(report: dict[str, Any]) -> str:
    machine = report["machine"]
    return f"{Path(report['model']).name} on {machine['processor']}, {machine['cores']} cores ({report['backend']})"


def remarks(report: dict[str, Any]) -> list[str]:
    machine, loops = report["machine"], [f"{one['prompt']} ({one['category']})" for one in report["looping_replies"]]
    return [
        f"{heading(report)}. Load at the start: {machine['load_at_start']:.1f}.",
        f"Memory reads at {machine['bandwidth_gb_per_second']:.0f} GB/s, so decoding that reads every weight for each "
        f"token cannot pass about {machine['plain_ceiling_tokens_per_second']:.0f} tok/s.",
        *([f"Left out, since their replies loop: prompts {', '.join(loops)}."] if loops else []),
    ]


def markdown(report: dict[str, Any]) -> str:
    rows = [
        ["prompts", *TITLES],
        ["---"] * (len(TITLES) + 1),
        *([row["category"], *cells(row)] for row in report["rows"]),
    ]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([*lines, "", *remarks(report), ""])


def write_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / "bench.json", report)
    for name, text in (("bench.md", markdown(report)), ("bench.svg", chart(heading(report), by_category(report)))):
        with atomically(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")
