"""Refusals, in the form that OpenAI's clients read."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST = 1000  # characters, as a message may quote the request

CLIENT_LEFT = 499  # nginx's status, which only the metrics see


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST])
        self.status, self.headers = status, _HEADERS.get(status)
        self._param, self._code = param and param[:_LONGEST], code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}


def bad(param: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param[:200]}: {reason}", param=param, code=code)
