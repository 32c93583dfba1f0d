"""The kinds of key, and the forms in which callers may give them."""

import hashlib
import hmac
import os
import re
import secrets
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from torch_modcache.encryption.atomic import appearing
from torch_modcache.encryption.pickling import refuse_pickling
from torch_modcache.errors import OverwriteError, WrongKeyError

KEY_VARIABLE = "TORCH_MODCACHE_KEY"
KEY_BYTES = 32
_LONGEST_KEY_FILE = 4096
_NOT_UTF8 = "is not text in UTF-8; if it holds a key, save it again with that encoding"
_TEXT = re.compile(r"modcache-([a-z]+)-([0-9a-f]{64})([0-9a-f]{8})")
# Enough of a key that a message must not repeat it.
_LOOKS_LIKE_A_KEY = re.compile(r"modcache-(key|private|signing|public|verify)-[0-9a-f]{16}", re.IGNORECASE)


class _KeyBytes:
    secret: ClassVar[bool] = True
    __slots__ = ("raw",)
    raw: bytes

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.secret:
            refuse_pickling(f"a {type(self).__name__}")
        return super().__reduce_ex__(protocol)

    def __copy__(self) -> Self:
        """A key never changes. Without these two methods, a copy would count as pickling."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class BaseKey(_KeyBytes):
    """32 bytes with a purpose. Its text carries a checksum, so that a slip in copying is not taken for another key."""

    label: ClassVar[str]
    __slots__ = ()

    def __init__(self, raw: bytes) -> None:
        if not isinstance(raw, bytes) or len(raw) != KEY_BYTES:
            raise ValueError(f"a {type(self).__name__} is made of {KEY_BYTES} bytes")
        self.raw = raw

    def to_text(self) -> str:
        body = f"modcache-{self.label}-{self.raw.hex()}"
        return body + hashlib.sha256(body.encode()).hexdigest()[:8]

    @classmethod
    def from_text(cls, text: str) -> Self:
        return _require(_parse(text, "the key text"), (cls,))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Never overwrites. Only its owner can read a secret key's file."""
        target = Path(path).expanduser()
        if os.path.lexists(target):
            raise OverwriteError(f"{target} exists, and a key file is never overwritten")
        with (
            appearing(target, 0o600 if self.secret else 0o644, may_replace=False) as descriptor,
            open(descriptor, "w", closefd=False) as file,
        ):
            print(self.to_text(), file=file)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and hmac.compare_digest(self.raw, other.raw)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'hidden' if self.secret else self.to_text()})"


class Key(BaseKey):
    """A random key, shared by whoever encrypts and whoever decrypts."""

    label = "key"


class PublicKey(BaseKey):
    """A customer's public key. Files are encrypted to it."""

    label, secret = "public", False


class PrivateKey(BaseKey):
    """A customer's own key."""

    label = "private"

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(KEY_BYTES))

    def public_key(self) -> PublicKey:
        return PublicKey(X25519PrivateKey.from_private_bytes(self.raw).public_key().public_bytes_raw())


class VerifyKey(BaseKey):
    """A vendor's public key. Loaders that trust it refuse whatever it did not sign."""

    label, secret = "verify", False


class SigningKey(BaseKey):
    """A vendor's own key."""

    label = "signing"

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(KEY_BYTES))

    def public_key(self) -> VerifyKey:
        return VerifyKey(Ed25519PrivateKey.from_private_bytes(self.raw).public_key().public_bytes_raw())


class Passphrase(_KeyBytes):
    __slots__ = ()

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text:
            raise ValueError("a passphrase is a string that is not empty")
        self.raw = unicodedata.normalize("NFC", text).encode()  # systems differ in how they spell an accent

    def __repr__(self) -> str:
        return "Passphrase(hidden)"


AnyKey = BaseKey | Passphrase
# A key, its text, or the path of a file that holds the text.
KeyLike = AnyKey | str | os.PathLike[str]
Keys = KeyLike | Sequence[KeyLike]
Kind = TypeVar("Kind")

_KINDS = {kind.label: kind for kind in (Key, PublicKey, PrivateKey, VerifyKey, SigningKey)}


def generate_key() -> Key:
    return Key(secrets.token_bytes(KEY_BYTES))


def keys_from(given: Keys, *kinds: type[Any]) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError("the list of keys is empty")
    return [_require(_resolve(item), kinds) for item in items]


def from_environment() -> AnyKey | None:
    text = os.environ.get(KEY_VARIABLE)
    return _resolve(text, f"${KEY_VARIABLE}") if text else None


def opening_keys(given: Keys | None) -> list[Key | PrivateKey | Passphrase]:
    given = from_environment() if given is None else given
    if given is None:
        raise WrongKeyError(f"no key was given, and ${KEY_VARIABLE} is not set")
    return keys_from(given, Key, PrivateKey, Passphrase)


def looks_like_a_key(text: str) -> bool:
    return bool(_LOOKS_LIKE_A_KEY.search(text))


def key_file_at(given: str | os.PathLike[str]) -> str | None:
    """An environment file keeps the quotes around a value, and nothing there expands `~`."""
    return next(filter(os.path.exists, (os.fspath(given), os.path.expanduser(_unquoted(os.fspath(given))))), None)


def _unquoted(text: str) -> str:
    text = text.strip("\ufeff").strip()
    return text[1:-1].strip() if text[:1] == text[-1:] and text.startswith(("'", '"')) else text


def _resolve(given: Any, origin: str = "the key") -> AnyKey:
    if isinstance(given, AnyKey):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"a key is a Key, its text or the path of a key file, not a {type(given).__name__}")
    if path := key_file_at(given):
        with open(path, "rb") as file:
            data = file.read(_LONGEST_KEY_FILE)
        try:
            return _parse(data.decode("utf-8-sig"), f"the file {path}")
        except UnicodeDecodeError:
            _refuse(f"the file {path}", _NOT_UTF8)
    if isinstance(given, os.PathLike) and not looks_like_a_key(str(given)):
        raise WrongKeyError(f"there is no key file {Path(given)}")
    if not looks_like_a_key(str(given)):  # it may be a passphrase, so it is not repeated either
        raise WrongKeyError(
            f"{origin} is neither a key's text nor a file that exists; for a passphrase use Passphrase()"
        )
    return _parse(str(given), origin)


def _parse(text: str, origin: str) -> BaseKey:
    if "\0" in text:  # UTF-16 without its mark
        _refuse(origin, _NOT_UTF8)
    text = _unquoted(text)
    match = _TEXT.fullmatch(text)
    if not match or match[1] not in _KINDS:
        _refuse(origin, "should be one line of UTF-8 that starts with modcache- and ends in 72 hex digits")
    key = _KINDS[match[1]](bytes.fromhex(match[2]))
    if key.to_text() != text:
        _refuse(origin, "fails its checksum, so it was copied wrongly")
    return key


def _refuse(origin: str, fault: str) -> NoReturn:
    raise WrongKeyError(f"{origin} is no key: it {fault}") from None


def _require(key: AnyKey, kinds: tuple[type[Kind], ...]) -> Kind:
    if not isinstance(key, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise WrongKeyError(f"this needs a {wanted}, not a {type(key).__name__}")
    return key
