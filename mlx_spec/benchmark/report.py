"""Presents a benchmark's report as the cells of a table, and writes it as JSON, Markdown and a chart."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_spec.benchmark.chart import chart
from mlx_spec.files import atomically, write_json

JsonObject = dict[str, Any]  # a report as `mlx-spec bench --json` prints it, or one of its rows

FORMAT_VERSION = 1
TITLES = ("arm", "tok/s", "vs plain", "first token", "tokens/pass", "draft/verify/rest", "peak GB", "same text")


def cells(row: JsonObject) -> list[str]:
    """Return the text under each of `TITLES` for one row. A cell is empty if the arm has no such figure."""
    first_token_seconds = row["first_token_seconds"]
    return [
        row["arm"],
        _speed_cell(row),
        f"{row['speedup']:.2f}x",
        "" if first_token_seconds is None else f"{first_token_seconds:.2f} s",
        f"{row['tokens_per_pass']:.2f}",
        _time_shares_cell(row),
        f"{row['peak_memory_gb']:.2f}",
        _same_text_cell(row),
    ]


def _speed_cell(row: JsonObject) -> str:
    text = f"{row['tokens_per_second']:.1f}"
    if row["replies"] > 1:
        text += f" ±{row['spread']:.0f}"
    return text


def _time_shares_cell(row: JsonObject) -> str:
    draft = row["draft_share"]
    verify = row["verify_share"]
    if draft is None:
        return ""
    rest = max(0, 1 - draft - verify)
    return f"{100 * draft:.0f}/{100 * verify:.0f}/{100 * rest:.0f}%"


def _same_text_cell(row: JsonObject) -> str:
    if row["same_text"] is None:
        return ""
    text = f"{row['same_text']}/{row['replies']}"
    if row["largest_logit_gap"] is not None:
        text += f" (logit gap {row['largest_logit_gap']:.2f})"
    return text


def by_category(report: JsonObject) -> dict[str, list[JsonObject]]:
    """Return the report's rows, grouped by the category of their prompts."""
    groups: dict[str, list[JsonObject]] = {}
    for row in report["rows"]:
        groups.setdefault(row["category"], []).append(row)
    return groups


def remarks(report: JsonObject) -> list[str]:
    """Return the lines that go under the table. They describe the machine, and name the prompts that were left out."""
    machine = report["machine"]
    lines = [
        f"{_heading(report)}. Load at the start: {machine['load_at_start']:.1f}.",
        f"Memory reads at {machine['bandwidth_gb_per_second']:.0f} GB/s, so decoding that reads every weight for each "
        f"token cannot pass about {machine['plain_ceiling_tokens_per_second']:.0f} tok/s.",
    ]
    looping = [f"{reply['prompt']} ({reply['category']})" for reply in report["looping_replies"]]
    if looping:
        lines.append(f"Left out, since their replies loop: prompts {', '.join(looping)}.")
    return lines


def write_report(folder: Path, report: JsonObject) -> None:
    """Write `bench.json`, `bench.md` and `bench.svg` into `folder`."""
    write_json(folder / "bench.json", report)
    texts = {"bench.md": _markdown(report), "bench.svg": chart(_heading(report), by_category(report))}
    for name, text in texts.items():
        with atomically(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")


def _heading(report: JsonObject) -> str:
    machine = report["machine"]
    return f"{Path(report['model']).name} on {machine['processor']}, {machine['cores']} cores ({report['backend']})"


def _markdown(report: JsonObject) -> str:
    titles = ["prompts", *TITLES]
    lines = [_markdown_row(titles), _markdown_row(["---"] * len(titles))]
    for row in report["rows"]:
        lines.append(_markdown_row([row["category"], *cells(row)]))
    return "\n".join([*lines, "", *remarks(report), ""])


def _markdown_row(texts: Iterable[str]) -> str:
    escaped = [text.replace("|", "\\|") for text in texts]
    return "| " + " | ".join(escaped) + " |"
