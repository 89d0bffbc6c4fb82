"""Markdown that is rendered a line at a time, so that the cost of a token does not grow with the reply.

The line that is still open is shown as it is, and replaced when it ends.
"""

import re
from collections import deque

from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Text

CODE_CONTEXT = 12  # lines that the lexer sees again, for strings and comments that span several
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^\s`]*)[^`]*")
_PREFIX = re.compile(
    r"(?P<indent>\s*)(?:(?P<heading>#{1,6}) +|(?P<bullet>[-*+]) +|(?P<number>\d+[.)] +)|(?P<quote>>) ?)?"
)
_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
# Neither HTML nor escapes: no character of the reply may vanish but the marks themselves.
_INLINE = MarkdownIt("zero").enable(["emphasis", "backticks", "strikethrough", "link"])


class MarkdownStream:
    def __init__(self, console: Console, style: str = "") -> None:
        self._console, self.style = console, style
        self._line, self._column, self._rows = "", 0, 0  # the open line, and the room that it takes on the screen
        self._fence, self._syntax = "", Syntax("", "text")
        self._code: deque[str] = deque(maxlen=CODE_CONTEXT)
        self._is_used = False

    def write(self, text: str) -> None:
        *ended, rest = text.replace("\t", "    ").split("\n")
        for piece in ended:
            self._end_line(piece)
        if rest:
            self._echo(rest)

    def close(self) -> bool:
        """Returns whether anything was shown."""
        if self._line:
            self._end_line("")
        return self._is_used

    def _send(self, text: str) -> None:
        self._console.file.write(text)
        self._console.file.flush()

    def _echo(self, piece: str) -> None:
        """The line is broken here and not by the terminal, so that its number of rows is known."""
        shown, width = "", self._console.width - 1
        for character in piece:
            if self._column + cell_len(character) > width:
                shown, self._column, self._rows = shown + "\n", 0, self._rows + 1
            shown, self._column = shown + character, self._column + cell_len(character)
        self._line += piece
        self._send(Style.parse(self.style).render(shown) if self.style else shown)

    def _end_line(self, piece: str) -> None:
        if self._rows >= self._console.height - 1:  # its start has scrolled away, so it stays as it is
            self._echo(piece)
            self._send("\n")
        else:
            with self._console.capture() as capture:
                self._render(self._line + piece)
            self._send("\r" + "\x1b[A" * self._rows + "\x1b[J" + capture.get())
        self._line, self._column, self._rows, self._is_used = "", 0, 0, True

    def _render(self, line: str) -> None:
        console, fence = self._console, _FENCE.fullmatch(line)
        if fence and not self._fence:
            self._fence, self._syntax = fence[1], Syntax("", fence[2] or "text", theme="ansi_dark")
            self._code.clear()
            console.print(Text(f"── {fence[2]}".rstrip(), "dim"))
        elif fence and fence[1].startswith(self._fence) and not fence[2]:
            self._fence = ""
            console.print(Text("──", "dim"))
        elif self._fence:
            self._code.append(line)
            context = "\n".join(self._code)
            text = self._syntax.highlight(context + "\n")[len(context) - len(line) : len(context)]
            console.print(text if text.plain == line else Text(line), style=self.style, soft_wrap=True)
        else:
            self._render_prose(line)

    def _render_prose(self, line: str) -> None:
        prefix = _PREFIX.match(line)
        assert prefix is not None  # every part of it is optional
        lead = prefix["indent"] + ("• " if prefix["bullet"] else "│ " if prefix["quote"] else prefix["number"] or "")
        body = _inline(line[prefix.end() :])
        if prefix["heading"]:
            body.stylize("bold underline" if len(prefix["heading"]) == 1 else "bold")
        lead = lead[-(self._console.width // 2) :]
        for row in body.wrap(self._console, self._console.width - len(lead)):
            self._console.print(Text(lead) + row, style=self.style, soft_wrap=True)
            lead = " " * len(lead)


def _inline(source: str) -> Text:
    text, styles, address = Text(), list[str](), ""
    for token in (token for block in _INLINE.parseInline(source) for token in block.children or ()):
        kind = token.type.rpartition("_")[0]
        if token.nesting > 0:
            styles.append(_EMPHASIS[kind])
            address = str(token.attrs.get("href", address))
        elif token.nesting < 0:
            styles.pop()
            text.append(f" ({address})" if kind == "link" else "")
        else:
            text.append(token.content, " ".join([*styles, *["cyan"] * (token.type == "code_inline")]))
    return text
