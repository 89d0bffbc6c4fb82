"""Tab in the chat, and notes that hold a command."""

import io

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console

from mlx_spec.cli.output import terminal
from mlx_spec.cli.repl.completion import CommandCompleter


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("/s", ["/set", "/save"]),
        ("/set max_t", ["/set max_tokens"]),
        ("/model smollm2-36", ["/model smollm2-360m"]),
        ("/model ./m", ["/model ./my docs/"]),
        ("/file ", ["/file my docs/"]),
        ("/file .", ["/file .hidden"]),
        ("/load my docs/c", ["/load my docs/chat.json"]),
        ("/save ~/my docs/", ["/save ~/my docs/chat.json"]),
        ("/file missing/", []),
        ("see /s", []),
    ],
)
def test_tab(typed, expected, tmp_path, monkeypatch):
    (tmp_path / "my docs").mkdir()
    (tmp_path / "my docs" / "chat.json").touch()
    (tmp_path / ".hidden").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    completions = CommandCompleter(["/set", "/save", "/file"]).get_completions(Document(typed), CompleteEvent())
    assert [typed[: len(typed) + each.start_position] + each.text for each in completions] == expected


def test_a_note_is_never_broken_within_a_command(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(terminal, "stderr_console", Console(file=screen, force_terminal=True, width=30))
    terminal.note("To train a drafter, run `mlx-spec train --bits 4`. It takes hours.", style="none")
    assert screen.getvalue().splitlines() == [
        "To train a drafter, run",
        "`mlx-spec train --bits 4`. It",
        "takes hours.",
    ]
