"""The container's header. docs/format.md specifies it."""

import hashlib
import hmac
import json
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch_modcache.encryption import fields
from torch_modcache.encryption.files import Source
from torch_modcache.encryption.keys import VerifyKey
from torch_modcache.encryption.recipients import Stanza, checked_stanzas, derive
from torch_modcache.encryption.segments import sealed_length
from torch_modcache.encryption.times import LATEST_TIME
from torch_modcache.errors import DamagedFileError, UnsupportedFileError

MAGIC = b"MODCACHE"
VERSION = 1
WEIGHTS, MODEL = "weights", "model"
MEMBER_COUNTS = {WEIGHTS: 1, MODEL: 4}
MOST_HEADER_BYTES = 2**20
MOST_MEMBER_BYTES = 2**44

_PREFIX = struct.Struct("<8sIII")  # magic, version, and the lengths of the two parts
_MAC_BYTES = 32
_SIGNATURE_FIELDS = {"signer": 32, "body": 32, "signature": 64}


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Terms:
    """The part that never changes. Every key of the file is derived from its bytes, and so from its dates."""

    data: bytes
    kind: str
    created: int
    expires: int | None
    lengths: list[int]

    @classmethod
    def parse(cls, data: bytes) -> "Terms":
        values = fields.parse_object(data, "header")
        kind, expires = values.get("kind"), values.get("expires")
        if not isinstance(kind, str) or kind not in MEMBER_COUNTS:
            raise UnsupportedFileError("the file is damaged, or holds something that needs a newer torch-modcache")
        lengths = fields.as_list(values.get("lengths"), "lengths", MEMBER_COUNTS[kind], MEMBER_COUNTS[kind])
        return cls(
            data,
            kind,
            fields.as_integer(values.get("created"), "time of creation", 0, LATEST_TIME),
            None if expires is None else fields.as_integer(expires, "expiry", 0, LATEST_TIME),
            [fields.as_integer(length, "length", 0, MOST_MEMBER_BYTES) for length in lengths],
        )

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @property
    def body_length(self) -> int:
        return sum(map(sealed_length, self.lengths))

    def subkey(self, file_key: bytes, purpose: str) -> bytes:
        return derive(file_key, f"modcache {VERSION} {purpose}".encode(), salt=self.digest)


@dataclass(frozen=True)
class Header:
    terms: Terms
    recipients: list[Stanza]
    signature: dict[str, str] | None
    data: bytes = b""  # as read, with the MAC

    @property
    def signer(self) -> VerifyKey | None:
        return VerifyKey(bytes.fromhex(self.signature["signer"])) if self.signature else None

    def encode(self, file_key: bytes) -> bytes:
        access = to_json({"recipients": self.recipients, "signature": self.signature})
        covered = _PREFIX.pack(MAGIC, VERSION, len(self.terms.data), len(access)) + self.terms.data + access
        return covered + self._mac(file_key, covered)

    def require_intact(self, file_key: bytes) -> None:
        if not hmac.compare_digest(self._mac(file_key, self.data[:-_MAC_BYTES]), self.data[-_MAC_BYTES:]):
            raise DamagedFileError("the file's header has been changed since it was written")

    def _mac(self, file_key: bytes, covered: bytes) -> bytes:
        return hmac.digest(self.terms.subkey(file_key, "header"), covered, "sha256")

    @classmethod
    def read(cls, source: Source) -> "Header":
        """Checks every length against its cap and the file's size. Nothing here is authenticated yet."""
        start = source.read(0, min(source.size, _PREFIX.size))
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise UnsupportedFileError(f"this is not a file of torch-modcache{_guess(start)}")
        if len(start) < _PREFIX.size:
            raise DamagedFileError("the file is cut short")
        _, version, terms_length, access_length = _PREFIX.unpack(start)
        if version != VERSION:
            raise UnsupportedFileError(
                f"the file has format {version}, and this torch-modcache reads {VERSION}; upgrade it"
            )
        length = _PREFIX.size + terms_length + access_length + _MAC_BYTES
        if length > MOST_HEADER_BYTES:
            raise DamagedFileError(f"the file's header claims more than {MOST_HEADER_BYTES} bytes")
        data = start + source.read(_PREFIX.size, length - _PREFIX.size)
        terms = Terms.parse(data[_PREFIX.size :][:terms_length])
        access = fields.parse_object(data[_PREFIX.size + terms_length : -_MAC_BYTES], "list of recipients")
        signature = access.get("signature")
        if signature is not None:
            for name, size in _SIGNATURE_FIELDS.items():
                fields.as_bytes(fields.as_object(signature, "signature").get(name), name, size)
        if source.size != (expected := length + terms.body_length):
            raise DamagedFileError(f"the file has {source.size} bytes, and should have {expected}")
        return cls(terms, checked_stanzas(access.get("recipients")), signature, data)


def blank_signature() -> dict[str, str]:
    """As long as a real one, so that the body can be placed before it is signed."""
    return {name: "00" * size for name, size in _SIGNATURE_FIELDS.items()}


def _guess(start: bytes) -> str:
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git"):
        return ": it is a Git LFS pointer, so run `git lfs pull`"
    if start.startswith((b"PK", b"\x80")) or start[8:9] == b"{":
        return ": it looks like a checkpoint that is not encrypted"
    return ""
