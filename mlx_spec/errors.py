"""The errors that a user can cause. Each message is one line that says what to do next."""


class MlxSpecError(Exception):
    """A model, file or setting cannot be used."""


class ArgumentError(MlxSpecError, ValueError):
    """An argument is of the wrong kind or out of range."""


class ContextLengthError(ArgumentError):
    """A prompt does not fit in the model's context. `prompt_tokens` is its length."""

    def __init__(self, message: str, prompt_tokens: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__
