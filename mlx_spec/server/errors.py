"""The errors that a client gets, in OpenAI's format."""

from starlette.responses import JSONResponse

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
MAX_MESSAGE_LENGTH = 2000  # characters


class APIError(Exception):
    """An error with its HTTP status.

    Attributes:
        status: The HTTP status.
        body: The JSON object for the client. Its `param` names the field at fault, and its `code` is OpenAI's name
            for the error.
    """

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        # The message may quote the client's text, which can be very long, or invalid Unicode.
        message = message.encode(errors="replace").decode()[:MAX_MESSAGE_LENGTH]
        self.body = {"error": {"message": message, "type": _error_type(status), "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return JSONResponse(self.body, self.status, headers)


def _error_type(status: int) -> str:
    if status in ERROR_TYPES:
        return ERROR_TYPES[status]
    return "invalid_request_error" if status < 500 else "server_error"
