"""The errors that a user can cause. Each message is one line that says what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager


class MlxSpecError(Exception):
    """A model, file or setting cannot be used."""


class ArgumentError(MlxSpecError, ValueError):
    """An argument is of the wrong kind or out of range."""


class ImageError(ArgumentError):
    """An image is damaged, too large or in an unknown format."""


class ContextLengthError(ArgumentError):
    """A prompt does not fit in the model's context. `prompt_tokens` is its length."""

    def __init__(self, message: str, prompt_tokens: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens


class DownloadError(MlxSpecError):
    """Files that the hub has could not be fetched. Another try may work."""


class NaNError(MlxSpecError):
    """The model's output is not a number. No other prompt, drafter or setting is likely to help."""

    MESSAGE = (
        "The model's output is NaN, so its weights are damaged or overflow their type. "
        "Download or convert it again, or try --precise (in Python, precise=True)."
    )

    def __init__(self, message: str = MESSAGE) -> None:  # `pickle` passes the message.
        super().__init__(message)


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def describe_os_error(error: OSError) -> str:
    """Return one line about a read or write that has failed."""
    reason = error.strerror or first_line(error)
    if error.filename is None:
        return f"A read or write has failed: {reason}. Check the disk and its free space."
    return f"Cannot use {error.filename}: {reason}. Check the path, its permissions and the free space."


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    """Turn the failure of any read or write in the block into an `MlxSpecError`."""
    try:
        yield
    except OSError as error:
        raise MlxSpecError(describe_os_error(error)) from error
