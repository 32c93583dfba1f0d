"""What passes between the user's process and the compiler process."""

import enum
import json
import struct
from typing import IO, Any, NamedTuple, Self

_TICKET = struct.Struct("=BQQ")


class Order(enum.IntEnum):
    COMPILE = enum.auto()
    CALLER_WAITS = enum.auto()
    NOBODY_WAITS = enum.auto()
    FINISH = enum.auto()  # no more jobs will come
    FINISH_ALONE = enum.auto()  # nor anything else, because the program is ending by itself


class Ticket(NamedTuple):
    """Requests wait in a file that has no name, and the pipe carries only their places in it.

    So submitting never blocks, and the requests outlive a script that ends at once.
    """

    order: Order
    offset: int = 0
    length: int = 0

    def encode(self) -> bytes:
        return _TICKET.pack(*self)

    @classmethod
    def read(cls, pipe: IO[bytes]) -> Self | None:
        """None once the other end is gone."""
        if not (data := pipe.read(_TICKET.size)):
            return None
        order, offset, length = _TICKET.unpack(data)
        return cls(Order(order), offset, length)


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
