"""A licence: a small signed file that lets one customer open one encrypted file until a date."""

import dataclasses
import hashlib
import json
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from torch_modcache.encryption import fields, times
from torch_modcache.encryption.files import Readable, reading
from torch_modcache.encryption.header import Header
from torch_modcache.encryption.keys import PrivateKey, SigningKey, VerifyKey
from torch_modcache.encryption.recipients import HPKE
from torch_modcache.errors import DamagedFileError, ExpiredError, SignatureError, UnsupportedFileError, WrongKeyError

MARK, _VERSION = "modcache license", 1
MOST_NAME_BYTES, _MOST_BYTES = 1024, 2**14
_PURPOSE = b"modcache 1 license"
_LENGTHS = {"file": 32, "body": 32, "customer": 32, "signer": 32, "wrapped": 80, "signature": 64}


@dataclass(frozen=True)
class License:
    name: str
    issued: int
    expires: int
    file: bytes  # the digest of the file's terms, which no rekeying changes
    body: bytes  # the digest of its contents, as in a file's own signature
    customer: bytes
    signer: bytes
    wrapped: bytes = b""
    signature: bytes = b""

    @classmethod
    def read(cls, given: Readable) -> "License":
        """Its signature is checked, but not whose that is."""
        if isinstance(given, str) and MARK in given and "{" in given:
            given = given.encode()  # its own text, as from an environment variable
        with reading(os.path.expanduser(given) if isinstance(given, str | os.PathLike) else given) as source:
            data = source.read(0, min(source.size, _MOST_BYTES + 1))
        if MARK.encode() not in data or len(data) > _MOST_BYTES:
            raise UnsupportedFileError("this is not a licence of torch-modcache, which is a small text in UTF-8")
        values = fields.parse_object(data.removeprefix(b"\xef\xbb\xbf"), "licence")
        if values.get(MARK) != _VERSION:
            raise UnsupportedFileError("the licence has a newer format than this torch-modcache reads; upgrade it")
        if not isinstance(values.get("name"), str):
            raise DamagedFileError("the licence has no name")
        dates = [fields.as_integer(values.get(name), name, 0, times.LATEST_TIME) for name in ("issued", "expires")]
        parts = {name: fields.as_bytes(values.get(name), name, length) for name, length in _LENGTHS.items()}
        found = cls(values["name"], dates[0], dates[1], **parts)
        try:
            Ed25519PublicKey.from_public_bytes(found.signer).verify(found.signature, found._statement() + found.wrapped)
        except InvalidSignature:
            raise SignatureError("the licence has been changed since it was signed") from None
        return found

    def sealed(self, file_key: bytes, signer: SigningKey) -> "License":
        """Every field goes into the wrapping, so a licence that is edited and signed again opens nothing."""
        wrapped = HPKE.encrypt(file_key, X25519PublicKey.from_public_bytes(self.customer), self._statement())
        signature = Ed25519PrivateKey.from_private_bytes(signer.raw).sign(self._statement() + wrapped)
        return dataclasses.replace(self, wrapped=wrapped, signature=signature)

    def to_text(self) -> str:
        values = {name: one.hex() if isinstance(one, bytes) else one for name, one in vars(self).items()}
        return json.dumps({MARK: _VERSION, **values}, indent=1) + "\n"

    def facts(self) -> dict[str, Any]:
        return {
            "kind": "license",
            "name": self.name,
            "created": times.moment(self.issued).isoformat(),
            "expires": times.moment(self.expires).isoformat(),
            "expired": times.now() > self.expires,
            "signer": VerifyKey(self.signer).to_text(),
        }

    def require_issued_for(self, header: Header, trusted: Sequence[VerifyKey] | None) -> None:
        """By a trusted key, or where none is given, by the file's own signer."""
        if self.file != header.terms.digest:
            raise WrongKeyError("the licence is for another file")
        signer = VerifyKey(self.signer)
        if trusted is None and signer != header.signer:
            fault = "another key has signed the file" if header.signer else "the file is not signed"
            raise SignatureError(f"the licence is not trusted, because {fault}; give the vendor's key as `trusted`")
        if trusted is not None and signer not in trusted:
            raise SignatureError(f"the licence is signed by {signer.to_text()}, which is not trusted")

    def require_in_force(self, now: int) -> None:
        times.require_begun("the licence was issued", self.issued, now)
        if now > self.expires:
            raise ExpiredError(f"the licence expired at {times.shown(self.expires)}; it is now {times.shown(now)}")

    def file_key(self, keys: Sequence[Any]) -> bytes:
        for key in keys:
            if isinstance(key, PrivateKey) and key.public_key().raw == self.customer:
                try:
                    return HPKE.decrypt(self.wrapped, X25519PrivateKey.from_private_bytes(key.raw), self._statement())
                except (InvalidTag, ValueError):
                    raise DamagedFileError("the licence has been changed since it was issued") from None
        raise WrongKeyError("the licence opens only with the private key of the customer that it was issued to")

    def _statement(self) -> bytes:
        dates = struct.pack("<QQ", self.issued, self.expires)
        covered = self.file + self.body + self.customer + self.signer + dates + self.name.encode(errors="replace")
        return _PURPOSE + hashlib.sha256(covered).digest()
