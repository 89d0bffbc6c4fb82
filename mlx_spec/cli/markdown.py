"""Renders Markdown a line at a time, so that the cost of showing a token does not grow with the reply.

The open line, which is the one that has not ended yet, is echoed as it is. When it ends, it is erased and rendered.
"""

import re
from collections import deque

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Text

CODE_CONTEXT_LINES = 12  # The lexer sees this many lines, so that it knows of strings and comments that span several.
CURSOR_UP = "\x1b[A"
ERASE_TO_END_OF_SCREEN = "\x1b[J"

CODE_FENCE = re.compile(r"\s*(?P<fence>`{3,}|~{3,})\s*(?P<language>[^\s`]*)[^`]*")
LINE_PREFIX = re.compile(
    r"(?P<indent>\s*)(?:(?P<heading>#{1,6}) +|(?P<bullet>[-*+]) +|(?P<number>\d+[.)] +)|(?P<quote>>) ?)?"
)
STYLE_OF_ELEMENT = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
# HTML and backslash escapes stay switched off, because no character may vanish except Markdown's own delimiters.
INLINE_PARSER = MarkdownIt("zero").enable(["emphasis", "backticks", "strikethrough", "link"])


class MarkdownStream:
    """Shows Markdown that arrives in pieces of any size.

    Attributes:
        style: The Rich style of all the text.
        has_output: Whether a whole line has been shown.
    """

    def __init__(self, console: Console, style: str = "") -> None:
        self.style = style
        self.has_output = False
        self._console = console
        self._open_line = ""
        self._column = 0  # the cursor's column
        self._wrapped_rows = 0  # how many screen rows the cursor is below the start of the open line
        self._open_fence = ""  # the fence that began the current code block, if there is one
        self._syntax = Syntax("", "text")
        self._recent_code: deque[str] = deque(maxlen=CODE_CONTEXT_LINES)

    def write(self, text: str) -> None:
        *line_endings, unfinished = text.replace("\t", "    ").split("\n")
        for piece in line_endings:
            self._end_line(piece)
        if unfinished:
            self._echo(unfinished)

    def close(self) -> None:
        """Render the open line, if there is one."""
        if self._open_line:
            self._end_line("")

    def _send(self, text: str) -> None:
        self._console.file.write(text)
        self._console.file.flush()

    def _echo(self, piece: str) -> None:
        """Add `piece` to the open line. It is wrapped here and not by the terminal, so that its rows can be counted."""
        width = self._console.width - 1
        shown = ""
        for character in piece:
            cells = cell_len(character)
            if self._column + cells > width:
                shown += "\n"
                self._column = 0
                self._wrapped_rows += 1
            shown += character
            self._column += cells
        self._open_line += piece
        if self.style:
            shown = Style.parse(self.style).render(shown)
        self._send(shown)

    def _end_line(self, last_piece: str) -> None:
        """Complete the open line with `last_piece`, and replace its echo with its rendering."""
        if self._wrapped_rows >= self._console.height - 1:
            # The line's start has scrolled off the screen and cannot be erased, so the echo stays.
            self._echo(last_piece)
            self._send("\n")
        else:
            with self._console.capture() as capture:
                self._render(self._open_line + last_piece)
            erase_echo = "\r" + CURSOR_UP * self._wrapped_rows + ERASE_TO_END_OF_SCREEN
            self._send(erase_echo + capture.get())
        self._open_line = ""
        self._column = 0
        self._wrapped_rows = 0
        self.has_output = True

    def _render(self, line: str) -> None:
        match = CODE_FENCE.fullmatch(line)
        if not self._open_fence:
            if match:
                self._begin_code(match["fence"], match["language"])
            else:
                self._render_prose(line)
        elif match and match["fence"].startswith(self._open_fence) and not match["language"]:
            self._end_code()
        else:
            self._render_code(line)

    def _begin_code(self, fence: str, language: str) -> None:
        self._open_fence = fence
        self._syntax = Syntax("", language if language else "text", theme="ansi_dark")
        self._recent_code.clear()
        self._console.print(Text(f"── {language}".rstrip(), "dim"))

    def _end_code(self) -> None:
        self._open_fence = ""
        self._console.print(Text("──", "dim"))

    def _render_code(self, line: str) -> None:
        self._recent_code.append(line)
        code = "\n".join(self._recent_code)
        line_start = len(code) - len(line)
        text = self._syntax.highlight(code + "\n")[line_start : len(code)]
        if text.plain != line:  # The lexer has changed some characters, so the line is shown without highlighting.
            text = Text(line)
        self._console.print(text, style=self.style, soft_wrap=True)

    def _render_prose(self, line: str) -> None:
        prefix = LINE_PREFIX.match(line)
        assert prefix is not None  # Every part of the pattern is optional.
        body = _render_inline(line[prefix.end() :])
        if prefix["heading"]:
            body.stylize("bold underline" if prefix["heading"] == "#" else "bold")
        margin = prefix["indent"] + _line_symbol(prefix)
        widest_margin = self._console.width // 2
        margin = margin[-widest_margin:]
        for row in body.wrap(self._console, self._console.width - len(margin)):
            self._console.print(Text(margin) + row, style=self.style, soft_wrap=True)
            margin = " " * len(margin)


def _line_symbol(prefix: re.Match[str]) -> str:
    """Return what is shown before the text of a list item or a quotation."""
    if prefix["bullet"]:
        return "• "
    if prefix["quote"]:
        return "│ "
    if prefix["number"]:
        return prefix["number"]
    return ""


def _render_inline(source: str) -> Text:
    """Return a line with its emphasis and code styled. A link's address follows its text in parentheses."""
    text = Text()
    open_styles: list[str] = []
    address = ""
    for token in _inline_tokens(source):
        element = token.type.rpartition("_")[0]  # The types are "strong_open", "strong_close" and so on.
        if token.nesting > 0:
            open_styles.append(STYLE_OF_ELEMENT[element])
            if element == "link":
                address = str(token.attrs["href"])
        elif token.nesting < 0:
            open_styles.pop()
            if element == "link":
                text.append(f" ({address})")
        elif token.type == "code_inline":
            text.append(token.content, " ".join([*open_styles, "cyan"]))
        else:
            text.append(token.content, " ".join(open_styles))
    return text


def _inline_tokens(source: str) -> list[Token]:
    tokens = []
    for block in INLINE_PARSER.parseInline(source):
        if block.children:
            tokens += block.children
    return tokens
