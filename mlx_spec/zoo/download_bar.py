"""Shows a download from the hub as one bar with the repository's name. The hub's own bars do not name it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm import tqdm

from mlx_spec.progress import download_bar


@contextmanager
def showing_download(name: str) -> Iterator[type[tqdm] | None]:
    """Show a bar for the repository `name`, and yield the `tqdm_class` with which the hub's client updates it.

    Where our bar cannot be shown, this yields None, which leaves the choice of bars to the hub's client.
    """
    bar = download_bar()
    if bar.disable or are_progress_bars_disabled():
        yield None
        return
    task = bar.add_task(f"Downloading {name}", total=None)
    # The hub's client counts both the bytes received and the bytes written. Our bar shows whichever is ahead.
    byte_counters: list[tqdm] = []

    class Forwarder(tqdm):
        """A tqdm bar that draws nothing itself, and passes its count on to our bar."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords["file"] = io.StringIO()
            keywords["disable"] = False
            super().__init__(*arguments, **keywords)
            if self.unit == "B":
                byte_counters.append(self)

        def display(self, *_arguments: object, **_keywords: object) -> None:
            if byte_counters:
                completed = max(counter.n for counter in byte_counters)
                known_totals = [counter.total for counter in byte_counters if counter.total]
                bar.update(task, completed=completed, total=max(known_totals, default=None))

    with bar:
        yield Forwarder
