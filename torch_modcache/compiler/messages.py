"""What passes between the user's process and the compiler process."""

import json
import struct
from typing import IO, Any, NamedTuple, Self

# Requests wait in a file that has no name, and the pipe carries only this: the offset and length of each.
# So submitting never blocks, and the requests outlive a script that ends at once.
TICKET = struct.Struct("QQ")


class StoreAddress(NamedTuple):
    folder: str
    limit: int
    url: str | None


class Request(NamedTuple):
    number: int
    backend: str  # as "module:class"
    runs_alone: bool
    job: dict[str, Any]
    store: StoreAddress | None

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        request = cls(*json.loads(data))
        return request._replace(store=request.store and StoreAddress(*request.store))


class Reply(NamedTuple):
    number: int
    error: str | None = None
    ends_process: bool = False  # whether the compiler process ends because of this job
    compiled_here: bool = False
    header: dict[str, Any] | None = None
    payload: bytes = b""

    def encode(self) -> bytes:
        return json.dumps([*self[:-1], len(self.payload)]).encode() + b"\n" + self.payload

    @classmethod
    def read(cls, pipe: IO[bytes]) -> Self | None:
        """None once the other end is gone."""
        line = pipe.readline()
        if not line.endswith(b"\n"):
            return None
        *fields, length = json.loads(line)
        payload = pipe.read(length)
        return cls(*fields)._replace(payload=payload) if len(payload) == length else None
