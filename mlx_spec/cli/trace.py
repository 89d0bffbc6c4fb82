"""`--trace`: where each token came from, and each round's tree."""

import math
from collections import Counter
from typing import Any

from rich.console import Console
from rich.text import Text
from rich.tree import Tree as Drawing

from mlx_spec.cli.reasoning import ReasoningPrinter
from mlx_spec.cli.terminal import printable
from mlx_spec.engine.tree import DRAFTER, GRAMMAR, LOOKUP, TARGET
from mlx_spec.generation.response import GenerationResponse

COLOURS = {DRAFTER: "green", LOOKUP: "blue", GRAMMAR: "magenta", TARGET: "none"}
WITHOUT_COLOUR = {DRAFTER: "bold", LOOKUP: "underline", GRAMMAR: "italic", TARGET: "none"}


class Trace:
    def __init__(self, console: Console, tokenizer: Any, draws_trees: bool, is_raw: bool) -> None:
        self._is_raw = is_raw
        self._reasoning = ReasoningPrinter()
        self._console, self._notes, self._tokenizer = console, Console(stderr=True), tokenizer
        self._styles, self._draws_trees = WITHOUT_COLOUR if console.no_color else COLOURS, draws_trees
        self._counts, self._text = Counter[str](), Text()
        self._round: list[GenerationResponse] = []

    def show(self, response: GenerationResponse) -> None:
        self._counts[response.source] += 1
        style = self._styles[response.source]
        if not self._is_raw:
            self._reasoning.show(response, style)
        self._text.append(printable(response.text if self._is_raw else response.answer), style)
        if not self._draws_trees:
            self._flush()
            return
        self._round.append(response)
        if response.source == TARGET or response.finish_reason:
            if response.stats.passes:
                self._reasoning.close()
                self._notes.print(self._drawing())
            self._round = []

    def close(self) -> None:
        """With trees, the text comes whole after them."""
        self._reasoning.close()
        self._text.append("\n")
        self._flush()
        counts = (
            Text(f"{self._counts[name]} {name}", style) for name, style in self._styles.items() if self._counts[name]
        )
        self._notes.print(Text("Tokens by source: ") + Text(", ").join(counts))

    def _flush(self) -> None:
        self._console.print(self._text, end="", soft_wrap=True)
        self._text = Text()

    def _word(self, token: int) -> str:
        return repr(self._tokenizer.decode([token]))

    def _drawing(self) -> Drawing:
        last = self._round[-1]
        tree, path = last._sampled.tree, [0, *(r._sampled.node for r in self._round if r._sampled.node is not None)]
        nodes = [Drawing(Text(f"Round {last.stats.passes}: {self._word(tree.tokens[0])}"), guide_style="dim")]
        for node in range(1, len(tree)):
            source, mark = tree.origin(node).source, "✓" if node in path else "✗"
            label = f"{mark} {self._word(tree.tokens[node])} {math.exp(tree.logprobs[node]):.0%} {source}"
            nodes.append(nodes[tree.parents[node]].add(Text(label, self._styles[source] if node in path else "dim")))
        if last.source == TARGET:
            nodes[path[-1]].add(Text(f"→ {self._word(last.token)} {TARGET}"))
        return nodes[0]
