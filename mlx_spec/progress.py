"""Spinners and progress bars for long work. They go to stderr, and only to a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column

# Everything for stderr shares one console, so that bars can nest and a warning appears above them.
stderr_console = Console(stderr=True)


def progress_bar() -> Progress:
    """Return a bar that counts steps."""
    return _progress(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())


def share_bar() -> Progress:
    """Return a bar without an estimate of its own, for work whose steps differ too much in length."""
    return _progress(BarColumn(), TimeElapsedColumn())


def download_bar() -> Progress:
    """Return a bar that counts bytes."""
    return _progress(BarColumn(), DownloadColumn(), TimeRemainingColumn())


@contextmanager
def spinner(description: str) -> Iterator[None]:
    """Show that work of unknown length is going on."""
    progress = _progress(TimeElapsedColumn())
    progress.add_task(description, total=None)
    with progress:
        yield


def _progress(*columns: ProgressColumn) -> Progress:
    """Return a display with a spinner, the description and these columns. It is erased when the work ends."""
    return Progress(
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
        *columns,
        console=stderr_console,
        disable=not (stderr_console.is_terminal and stderr_console.is_interactive),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    )
