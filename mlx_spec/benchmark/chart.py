"""A bar chart of tokens a second, as SVG."""

import re
from html import escape
from typing import Any

from mlx_spec.benchmark.runners import DRAFTED, PLAIN

WIDTH, LEFT, LONGEST, ROW = 640, 150, 370, 20


def chart(title: str, categories: dict[str, list[dict[str, Any]]]) -> str:
    fastest = max((row["tokens_per_second"] for rows in categories.values() for row in rows), default=1)
    parts, y = [_text(12, 24, f"Tokens a second: {title}", 'font-weight="bold"')], 32
    for category, rows in categories.items():
        y += ROW + 4
        parts.append(_text(12, y, category, 'font-weight="bold"'))
        for row in rows:
            y, length = y + ROW, max(1, round(LONGEST * row["tokens_per_second"] / fastest))
            colour = "#1a7f64" if row["arm"].startswith(DRAFTED) else "#6e7781" if row["arm"] == PLAIN else "#a9c4d9"
            parts += [
                _text(LEFT - 8, y, row["arm"], 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                _text(LEFT + length + 6, y, f"{row['tokens_per_second']:.1f} ({row['speedup']:.2f}x)"),
            ]
    size = f'width="{WIDTH}" height="{y + ROW}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    shown = escape(re.sub(r"[\x00-\x1f]", " ", text))
    return f'<text x="{x}" y="{y}" {attributes}>{shown}</text>'
