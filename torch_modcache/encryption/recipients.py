"""Wraps a file's key once for each recipient."""

import secrets
from collections.abc import Sequence
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from torch_modcache.encryption import fields
from torch_modcache.encryption.keys import KEY_BYTES, Key, Passphrase, PrivateKey, PublicKey
from torch_modcache.errors import DamagedFileError, WrongKeyError

MOST_RECIPIENTS = 1024
MOST_PASSPHRASES = 4  # each costs an Argon2 run to try
# RFC 9106's choice for when memory is scarce, and the most that a file may ask for.
ARGON2_COST = {"memory_kib": 2**16, "iterations": 3, "lanes": 4}
_ARGON2_LIMITS = {"memory_kib": (128, 2**20), "iterations": (1, 10), "lanes": (1, 16)}

_SALT_BYTES = 16
_WRAPPED_BYTES = {"key": KEY_BYTES + 16, "passphrase": KEY_BYTES + 16, "public": 32 + KEY_BYTES + 16}
_TYPES = {Key: "key", Passphrase: "passphrase", PrivateKey: "public"}
_PURPOSE = b"modcache 1 recipient"
_NONCE = bytes(12)  # each wrapping key comes from a fresh salt, and is used once
HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

Stanza = dict[str, Any]


def derive(secret: bytes, info: bytes, salt: bytes | None = None) -> bytes:
    return HKDF(hashes.SHA256(), KEY_BYTES, salt, info).derive(secret)


def wrap_file_key(file_key: bytes, recipient: Key | Passphrase | PublicKey) -> Stanza:
    if isinstance(recipient, PublicKey):
        wrapped = HPKE.encrypt(file_key, X25519PublicKey.from_public_bytes(recipient.raw), _PURPOSE)
        return {"type": "public", "wrapped": wrapped.hex()}
    stanza: Stanza = {"type": _TYPES[type(recipient)], "salt": secrets.token_hex(_SALT_BYTES)}
    if isinstance(recipient, Passphrase):
        stanza.update(ARGON2_COST)
    return {**stanza, "wrapped": _cipher(stanza, recipient).encrypt(_NONCE, file_key, None).hex()}


def unwrap_file_key(stanzas: Sequence[Stanza], keys: Sequence[Key | Passphrase | PrivateKey]) -> bytes:
    for key, stanza in ((key, stanza) for key in keys for stanza in stanzas if stanza["type"] == _TYPES[type(key)]):
        wrapped = bytes.fromhex(stanza["wrapped"])
        try:
            if isinstance(key, PrivateKey):
                return HPKE.decrypt(wrapped, X25519PrivateKey.from_private_bytes(key.raw), _PURPOSE)
            return _cipher(stanza, key).decrypt(_NONCE, wrapped, None)
        except (InvalidTag, ValueError):
            continue
    kinds = ", ".join(sorted({stanza["type"] for stanza in stanzas}))
    raise WrongKeyError(f"the key does not open this file, whose recipients are of the kind: {kinds}")


def checked_stanzas(value: Any) -> list[Stanza]:
    stanzas = [fields.as_object(item, "recipient") for item in fields.as_list(value, "recipients", 1, MOST_RECIPIENTS)]
    for stanza in stanzas:
        kind = stanza.get("type")
        if not isinstance(kind, str) or kind not in _WRAPPED_BYTES:
            raise DamagedFileError("the file has a recipient of an unknown kind")
        fields.as_bytes(stanza.get("wrapped"), "wrapped key", _WRAPPED_BYTES[kind])
        if kind != "public":
            fields.as_bytes(stanza.get("salt"), "salt", _SALT_BYTES)
        if kind == "passphrase":
            for name, (least, most) in _ARGON2_LIMITS.items():
                fields.as_integer(stanza.get(name), f"Argon2 {name}", least, most)
    if sum(stanza["type"] == "passphrase" for stanza in stanzas) > MOST_PASSPHRASES:
        raise DamagedFileError(f"the file has more than {MOST_PASSPHRASES} passphrases")
    return stanzas


def _cipher(stanza: Stanza, key: Key | Passphrase) -> AESGCM:
    salt, secret = bytes.fromhex(stanza["salt"]), key.raw
    if isinstance(key, Passphrase):
        cost = {"iterations": stanza["iterations"], "lanes": stanza["lanes"], "memory_cost": stanza["memory_kib"]}
        secret = Argon2id(salt=salt, length=KEY_BYTES, **cost).derive(secret)
    return AESGCM(derive(secret, _PURPOSE, salt))
