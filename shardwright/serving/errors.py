"""Errors in the shape that OpenAI's clients expect."""

from collections.abc import Mapping

CLIENT_LEFT = 499
"""nginx's status for a request that nobody waits for any more."""

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    @property
    def body(self) -> dict[str, object]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": None, "code": None}}
