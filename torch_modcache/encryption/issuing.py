"""Issues licences."""

from typing import Any

from torch_modcache.encryption import container, times
from torch_modcache.encryption.files import PathLike, Readable, replacing, require_replaceable
from torch_modcache.encryption.keys import KeyLike, Keys, PublicKey, SigningKey, keys_from
from torch_modcache.encryption.licenses import MARK, MOST_NAME_BYTES, License


def issue_license(
    model_file: Readable,
    key: Keys | None = None,
    *,
    to: KeyLike,
    expires: times.End,
    sign: KeyLike,
    output: PathLike,
    name: str = "",
) -> dict[str, Any]:
    """Writes a licence for one customer, and returns what `inspect` would show of it. The file stays as it is.

    Args:
        key: One that opens the file. The customer never gets it.
        to: The customer's `PublicKey`.
        expires: A date, which lasts to its end in UTC; a datetime; either as ISO text; or a timedelta from now.
        sign: The vendor's `SigningKey`.
        name: The customer's, for people to read.
    """
    (customer,), (signer,), end = keys_from(to, PublicKey), keys_from(sign, SigningKey), times.time_of(expires)
    if len(name.encode()) > MOST_NAME_BYTES or not name.isprintable():
        raise ValueError(f"a licence's name is one line of at most {MOST_NAME_BYTES} bytes")
    require_replaceable(output, MARK.encode(), "a licence")
    with container.opening(model_file, key) as opened:
        terms = opened.header.terms
        if terms.expires is not None and terms.expires < end:
            raise ValueError(f"the file itself expires at {times.shown(terms.expires)}, before the licence would")
        body, vendor = opened.body_digest(signer.public_key()), signer.public_key().raw
        issued = License(name, times.now(), end, terms.digest, body, customer.raw, vendor).sealed(
            opened.file_key, signer
        )
    with replacing(output) as descriptor, open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        file.write(issued.to_text())
    return issued.facts()
