"""The entry point of the command. A user's mistake gives one line on stderr and exit status 2."""

import io
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from mlx_spec.cli.bench import bench
from mlx_spec.cli.chat import chat
from mlx_spec.cli.doctor import doctor
from mlx_spec.cli.generate import generate
from mlx_spec.cli.models import models
from mlx_spec.cli.serve import serve
from mlx_spec.cli.terminal import exit_on_interrupt, note
from mlx_spec.cli.train import train
from mlx_spec.errors import MlxSpecError

ERROR_EXIT_STATUS = 2

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (generate, chat, bench, train, serve, models, doctor):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top_level(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run local language models faster by speculative decoding. Every token is still the model's own choice."""
    if show_version:
        print(f"mlx-spec {version('mlx-spec')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


class _WarningPrinter(logging.Handler):
    """Prints the library's warnings through the console that also draws the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow")


def run(arguments: list[str]) -> int:
    """Run the command with these arguments, and return its exit status."""
    logger = logging.getLogger("mlx_spec")
    handler = _WarningPrinter()
    logger.addHandler(handler)
    try:
        status = app(arguments, prog_name="mlx-spec", standalone_mode=False)
        return 0 if status is None else status
    except MlxSpecError as error:
        note(f"Error: {error}", "red")
    except typer.TyperException as error:
        one_line = " ".join(error.format_message().split())
        note(f"Error: {one_line.rstrip('.')}. See --help.", "red")
    finally:
        logger.removeHandler(handler)
    return ERROR_EXIT_STATUS


def main() -> None:
    """Set up the process, run the command on `sys.argv`, and exit."""
    exit_on_interrupt()
    # Transformers is used only for its tokenizers, so its advice to install PyTorch would mislead.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The hub's client logs each retry, whereas our own error gives the outcome in one line.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write characters that the encoding lacks.
    sys.exit(run(sys.argv[1:]))
