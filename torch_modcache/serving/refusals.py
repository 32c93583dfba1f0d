"""What a caller is told of an error."""

import logging
from typing import Any, NamedTuple

from aiohttp import web

from torch_modcache.devices.device import is_out_of_memory
from torch_modcache.errors import ExpiredError, InputMismatchError, NoDeviceError
from torch_modcache.serving.protocol import BadMessage

logger = logging.getLogger("torch_modcache.server")
_LONGEST_ERROR = 2000
_TYPES_OF_OPENAI = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class BadParameter(BadMessage):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name


class Refusal(NamedTuple):
    status: int
    kind: str
    message: str
    parameter: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Only our own messages go out. One of torch's could quote a value that was computed from the weights."""
        kind = type(error).__name__
        if isinstance(error, web.HTTPException):
            return cls(error.status, "ServerError", error.text or error.reason)
        if isinstance(error, BadMessage):
            return cls(400, "BadMessage", str(error), error.name if isinstance(error, BadParameter) else None)
        if isinstance(error, InputMismatchError | ExpiredError):
            return cls(403 if isinstance(error, ExpiredError) else 400, kind, str(error))
        if isinstance(error, NoDeviceError):
            return cls(503, kind, "no device is left that can run the model")
        if is_out_of_memory(error):
            return cls(413, "ServerError", "the call needs more memory than the server has")
        if isinstance(error, IndexError | RuntimeError | ValueError | ArithmeticError):
            return cls(400, kind, f"the model refuses the values of its inputs, with {kind}")
        logger.error("a request has failed with %s", kind)
        return cls(500, "ServerError", "the server has failed")

    def to_json(self, for_openai: bool) -> dict[str, Any]:
        message = self.message[:_LONGEST_ERROR]
        if not for_openai:
            return {"error": message, "kind": self.kind}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind, parameter = _TYPES_OF_OPENAI.get(self.status, usual), self.parameter and self.parameter[:_LONGEST_ERROR]
        return {"error": {"message": message, "type": kind, "param": parameter, "code": self.kind}}
