"""Prints a reply's reasoning to stderr, so that stdout holds the answer alone."""

from rich.text import Text

from mlx_spec.cli.terminal import printable
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.progress import stderr_console


class ReasoningPrinter:
    def __init__(self) -> None:
        self._is_in_line = False

    def show(self, response: GenerationResponse, style: str = "dim") -> None:
        """Print the response's reasoning, and end its last line once the answer begins."""
        if text := printable(response.reasoning):
            stderr_console.print(Text(text, style), end="", soft_wrap=True)
            self._is_in_line = not text.endswith("\n")
        if response.answer:
            self.close()

    def close(self) -> None:
        if self._is_in_line:
            stderr_console.print()
        self._is_in_line = False
