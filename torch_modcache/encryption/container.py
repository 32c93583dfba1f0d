"""Writes, opens and rekeys encrypted files."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from torch_modcache.encryption import segments, times
from torch_modcache.encryption.files import (
    MappedOutput,
    PathLike,
    Readable,
    Source,
    creating,
    reading,
    replacing,
    require_replaceable,
)
from torch_modcache.encryption.header import MAGIC, MODEL, Header, Terms, blank_signature, to_json
from torch_modcache.encryption.keys import (
    KEY_BYTES,
    Key,
    KeyLike,
    Keys,
    Passphrase,
    PrivateKey,
    PublicKey,
    SigningKey,
    VerifyKey,
    from_environment,
    generate_key,
    keys_from,
    opening_keys,
)
from torch_modcache.encryption.licenses import License
from torch_modcache.encryption.memory import private_buffer
from torch_modcache.encryption.recipients import (
    MOST_PASSPHRASES,
    MOST_RECIPIENTS,
    Stanza,
    unwrap_file_key,
    wrap_file_key,
)
from torch_modcache.encryption.segments import Gather, Progress
from torch_modcache.encryption.times import Duration, End, moment
from torch_modcache.errors import ExpiredError, OverwriteError, SignatureError, UnsupportedFileError

_COPY_BYTES = 2**22


class Member(NamedTuple):
    length: int
    gather: Gather

    @classmethod
    def of(cls, data: bytes) -> "Member":
        return cls(len(data), lambda offset, length, scratch: memoryview(data)[offset : offset + length])


@dataclass(frozen=True)
class Sealing:
    """The checked arguments of a write, so that a bad one is found before any slow work."""

    keys: Any  # one key, or a list: whichever the caller gave
    lifetime: int | None  # milliseconds
    signer: SigningKey | None
    end: int | None = None  # in place of a lifetime
    has_new_key: bool = False  # the caller gave none

    @classmethod
    def of(cls, key: Keys | None, expires_in: Duration, sign: KeyLike | None, expires: End = None) -> "Sealing":
        if expires is not None and expires_in is not None:
            raise ValueError("give expires or expires_in, and not both")
        known = from_environment() if key is None else key
        given: Any = generate_key() if known is None else known
        keys = keys_from(given, Key, Passphrase, PublicKey, PrivateKey)
        _require_few_enough([{"type": "passphrase" if isinstance(one, Passphrase) else ""} for one in keys])
        signer = None if sign is None else keys_from(sign, SigningKey)[0]
        lifetime, end = times.milliseconds_of(expires_in), None if expires is None else times.time_of(expires)
        return cls(keys if isinstance(given, list | tuple) else keys[0], lifetime, signer, end, known is None)

    def require_writable(self, path: PathLike) -> None:
        """A caller who dropped the new key would be left with neither the old file nor the new one."""
        if self.has_new_key and os.path.isfile(path):
            raise OverwriteError(f"{path} exists, and with no key it is not overwritten; pass a key, or remove it")
        require_replaceable_by_encrypted(path)

    @property
    def recipients(self) -> list[Any]:
        keys = self.keys if isinstance(self.keys, list) else [self.keys]
        return [key.public_key() if isinstance(key, PrivateKey) else key for key in keys]

    def stanzas(self, file_key: bytes) -> list[Stanza]:
        return [wrap_file_key(file_key, key) for key in self.recipients]


def _require_few_enough(stanzas: Sequence[Stanza]) -> None:
    if (
        not 0 < len(stanzas) <= MOST_RECIPIENTS
        or sum(one["type"] == "passphrase" for one in stanzas) > MOST_PASSPHRASES
    ):
        raise ValueError(
            f"a file has 1 to {MOST_RECIPIENTS} recipients, at most {MOST_PASSPHRASES} of them passphrases"
        )


def require_replaceable_by_encrypted(path: PathLike) -> None:
    require_replaceable(path, MAGIC, "an encrypted file")


def write(
    path: PathLike, kind: str, members: Sequence[Member], sealing: Sealing, progress: Progress | None = None
) -> None:
    sealing.require_writable(path)
    file_key, created = secrets.token_bytes(KEY_BYTES), times.now()
    expires = sealing.end if sealing.lifetime is None else created + sealing.lifetime
    lengths = [member.length for member in members]
    terms = Terms.parse(to_json({"kind": kind, "created": created, "expires": expires, "lengths": lengths}))
    header = Header(terms, sealing.stanzas(file_key), blank_signature() if sealing.signer else None)
    start = header_length = len(header.encode(file_key))
    body_key, hashes = terms.subkey(file_key, "body"), b""

    with (
        creating(path) if sealing.has_new_key else replacing(path) as descriptor,
        contextlib.closing(MappedOutput(descriptor, start + terms.body_length)) as output,
    ):

        def before(base: int, first: int, stop: int) -> None:
            output.prepare(base + first, base + stop)

        def after(base: int, first: int, stop: int) -> None:
            output.release(base + first, base + stop)
            if progress:
                progress(stop - first)

        for number, member in enumerate(members):
            stop = start + segments.sealed_length(member.length)
            with output.view[start:stop] as view:
                callbacks = partial(before, start), partial(after, start)
                hashes += segments.encrypt(body_key, _context(number), *member, view, bool(sealing.signer), *callbacks)
            start = stop
        if sealing.signer:
            body = hashlib.sha256(hashes).digest()
            signature = Ed25519PrivateKey.from_private_bytes(sealing.signer.raw).sign(_statement(terms, file_key, body))
            signer = sealing.signer.public_key().raw
            header = replace(
                header, signature={"signer": signer.hex(), "body": body.hex(), "signature": signature.hex()}
            )
        output.view[:header_length] = header.encode(file_key)


def _context(number: int) -> bytes:
    return f"member {number}".encode()


def _statement(terms: Terms, file_key: bytes, body_digest: bytes) -> bytes:
    """What a signature covers. The body's hashes, since any holder of the key can forge data under its tags."""
    return b"modcache 1 signature" + terms.digest + terms.subkey(file_key, "commitment") + body_digest


def require_in_force(terms: Terms, now: int) -> None:
    if terms.expires is None:
        return
    times.require_begun("the file was encrypted", terms.created, now)
    if now > terms.expires:
        created, expired, present = map(times.shown, (terms.created, terms.expires, now))
        raise ExpiredError(f"the file was encrypted at {created} and expired at {expired}; it is now {present}")


class Opened:
    """A file whose expiry, key, header and signer have been checked. None of its body has been read yet."""

    def __init__(
        self,
        source: Source,
        key: Keys | None,
        trusted: Keys | None,
        kind: str | None,
        license: Readable | None = None,
        gives_contents: bool = True,
    ) -> None:
        """Only what `gives_contents` is refused after the expiry."""
        self.source = source
        self.clock = times.Clock()  # for whoever goes on checking the dates, from before the file is decrypted
        self.header = header = Header.read(source)
        terms = header.terms
        if kind and terms.kind != kind:
            held = (
                "a packed model; open it with load" if terms.kind == MODEL else "weights; open it with load_encrypted"
            )
            raise UnsupportedFileError(f"the file holds {held}")
        if gives_contents:
            require_in_force(terms, times.now())
        signers = None if trusted is None else keys_from(trusted, VerifyKey)
        self.license = None if license is None else License.read(license)
        if self.license:
            # A trusted licence vouches for the contents, whether or not the file has a signature of its own.
            self.license.require_issued_for(header, signers)
            self.license.require_in_force(times.now())
            self._signed_body = None if signers is None else self.license.body
            self.file_key = self.license.file_key(opening_keys(key))
        else:
            self._signed_body = None if signers is None else self._trusted_body(signers)
            self.file_key = unwrap_file_key(header.recipients, opening_keys(key))
        header.require_intact(self.file_key)
        if self._signed_body and not self.license:
            self._require_valid_signature(self._signed_body)
        elif self.license and signers is None:  # it counts because the file names the same signer
            self._require_valid_signature(self._trusted_body([VerifyKey(self.license.signer)]))

    def body_digest(self, own: VerifyKey) -> bytes:
        """Unless that key has signed it already, this reads the whole file."""
        if self.header.signer == own:
            self._require_valid_signature(body := self._trusted_body([own]))
            return body
        return self._digest_of_body([None] * len(self.header.terms.lengths), None, hashed=True)

    def _require_valid_signature(self, body: bytes) -> None:
        assert self.header.signature
        signer, signature = (bytes.fromhex(self.header.signature[name]) for name in ("signer", "signature"))
        try:
            statement = _statement(self.header.terms, self.file_key, body)
            Ed25519PublicKey.from_public_bytes(signer).verify(signature, statement)
        except InvalidSignature:
            raise SignatureError("the file's signature is not valid") from None

    def _trusted_body(self, trusted: list[VerifyKey]) -> bytes:
        signature = self.header.signature
        if signature is None:
            raise SignatureError("the file is not signed")
        if (signer := VerifyKey(bytes.fromhex(signature["signer"]))) not in trusted:
            raise SignatureError(f"the file is signed by {signer.to_text()}, which is not trusted")
        return bytes.fromhex(signature["body"])

    def decrypt(self, progress: Progress | None = None) -> list[memoryview]:
        buffers = [private_buffer(length) for length in self.header.terms.lengths]
        self._read_body(buffers, progress)
        return buffers

    def check(self, progress: Progress | None = None) -> None:
        self._read_body([None] * len(self.header.terms.lengths), progress)

    def _read_body(self, outputs: Sequence[memoryview | None], progress: Progress | None) -> None:
        digest = self._digest_of_body(outputs, progress, hashed=bool(self._signed_body))
        if self._signed_body and digest != self._signed_body:
            raise SignatureError("the file's contents are not those that were signed")

    def _digest_of_body(self, outputs: Sequence[memoryview | None], progress: Progress | None, hashed: bool) -> bytes:
        terms, start, hashes = self.header.terms, len(self.header.data), b""
        key = terms.subkey(self.file_key, "body")
        for number, (length, output) in enumerate(zip(terms.lengths, outputs, strict=True)):
            hashes += segments.decrypt(
                key, _context(number), length, self.source.after(start), output, hashed, progress
            )
            start += segments.sealed_length(length)
        return hashlib.sha256(hashes).digest()


@contextlib.contextmanager
def opening(
    file: Readable,
    key: Keys | None,
    trusted: Keys | None = None,
    kind: str | None = None,
    license: Readable | None = None,
    gives_contents: bool = True,
) -> Iterator[Opened]:
    with reading(file) as source:
        yield Opened(source, key, trusted, kind, license, gives_contents)


def rekey(
    path: PathLike,
    key: Keys | None,
    recipients: Keys | None = None,
    *,
    keep: bool | Sequence[int] = False,
    output: PathLike | None = None,
    progress: Progress | None = None,
) -> None:
    """Changes who can open a file. The body is copied as it is, so the dates and the signature stay.

    Args:
        key: One that opens the file now.
        recipients: The new ones.
        keep: True keeps the present recipients too. A list keeps those at its positions.
        output: Where to write. None: in place.
    """
    if output:
        require_replaceable_by_encrypted(output)
    with opening(path, key, gives_contents=False) as opened:
        header = opened.header
        positions = range(len(header.recipients)) if keep is True else keep or ()
        if not all(0 <= position < len(header.recipients) for position in positions):
            raise ValueError(f"the file's recipients are numbered from 0 to {len(header.recipients) - 1}")
        stanzas = [header.recipients[position] for position in positions]
        stanzas += [] if recipients is None else Sealing.of(recipients, None, None).stanzas(opened.file_key)
        _require_few_enough(stanzas)
        with replacing(output or path) as descriptor, open(descriptor, "wb", closefd=False) as file:
            file.write(replace(header, recipients=stanzas).encode(opened.file_key))
            for offset in range(len(header.data), opened.source.size, _COPY_BYTES):
                count = file.write(opened.source.read(offset, min(_COPY_BYTES, opened.source.size - offset)))
                if progress:
                    progress(count)


def inspect_encrypted(file: Readable) -> dict[str, Any]:
    """What a file shows without a key. None of it is authenticated until the file is opened."""
    with reading(file) as source:
        header = Header.read(source)
    terms = header.terms
    return {
        "kind": terms.kind,
        "size": sum(terms.lengths),
        "created": moment(terms.created).isoformat(),
        "expires": None if terms.expires is None else moment(terms.expires).isoformat(),
        "expired": terms.expires is not None and times.now() > terms.expires,
        "recipients": [stanza["type"] for stanza in header.recipients],
        "signer": header.signer.to_text() if header.signer else None,
    }
