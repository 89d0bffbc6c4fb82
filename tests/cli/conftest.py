import io
import sys

import pytest

from mlx_spec.cli import repl, serve
from mlx_spec.cli.main import run


@pytest.fixture
def command(tiny, capsys, monkeypatch):
    """Runs a command in this process, by default on a tiny Llama. Gives its status, stdout and stderr."""

    def command(name, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        for module in (repl, serve):
            monkeypatch.setattr(module, "raise_on_interrupt", lambda: None)
        status = run([name, "--model", str(tiny()), *map(str, arguments)])
        return status, *capsys.readouterr()

    return command
