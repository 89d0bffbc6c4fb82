"""The entry point: a user's mistake gives one line and exit status 2."""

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

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (generate, chat, bench, train, serve, models, doctor):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Faster local language models, with every token still the model's own choice."""
    if show_version:
        print(f"mlx-spec {version('mlx-spec')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow")


def run(arguments: list[str]) -> int:
    logger, handler = logging.getLogger("mlx_spec"), _Warnings()
    logger.addHandler(handler)
    try:
        return app(arguments, prog_name="mlx-spec", standalone_mode=False) or 0
    except MlxSpecError as error:
        note(f"Error: {error}", "red")
    except typer.TyperException as error:
        note(f"Error: {' '.join(error.format_message().split()).rstrip('.')}. See --help.", "red")
    finally:
        logger.removeHandler(handler)
    return 2


def main() -> None:
    exit_on_interrupt()
    # Transformers is here for its tokenizers, so its advice to install PyTorch is beside the point.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # it logs each retry, and our one line gives the outcome
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
