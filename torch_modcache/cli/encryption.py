"""`keygen`, `encrypt`, `inspect`, `verify` and `rekey`. Keys come from files, the environment or a prompt."""

import argparse
import contextlib
import getpass
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import humanfriendly
from tabulate import tabulate
from tqdm import tqdm

from torch_modcache.encryption import container
from torch_modcache.encryption.checkpoints import read_checkpoint, without_prefixes
from torch_modcache.encryption.header import MAGIC, WEIGHTS
from torch_modcache.encryption.keys import KEY_VARIABLE, Passphrase, PrivateKey, SigningKey, generate_key
from torch_modcache.encryption.segments import Progress
from torch_modcache.encryption.tensors import as_member
from torch_modcache.errors import ModcacheError


def add_commands(commands: Any) -> None:
    def command(name: str, run: Any, summary: str, path: str, about_path: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("path", type=Path, metavar=path, help=about_path)
        parser.set_defaults(run=run)
        return parser

    keygen = command("keygen", _keygen, "make a key", "FILE", "never overwritten; a public half goes to FILE.pub")
    keygen.add_argument("--kind", choices=("key", "recipient", "signing"), default="key", help="default: key")

    encrypt = command(
        "encrypt", _encrypt, "encrypt weights", "CHECKPOINT", ".safetensors, .pt, .bin or a model's folder"
    )
    encrypt.add_argument("output", type=Path, metavar="OUTPUT")
    _add_keys(encrypt, "", "a key or a customer's public key; may be repeated")
    encrypt.add_argument("--expires-in", metavar="TIME", help="such as 3600, 12h or 30d")
    encrypt.add_argument("--sign", type=Path, metavar="FILE", help="a signing key")
    encrypt.add_argument("--entry", help="which of a checkpoint's state_dicts to take")
    encrypt.add_argument("--keep-prefixes", action="store_true", help="keep `module.` and `_orig_mod.` in names")

    inspect = command("inspect", _inspect, "show what a file tells without a key", "FILE", "an encrypted file")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    verify = command("verify", _verify, "check every byte of a file", "FILE", "an encrypted file")
    _add_keys(verify, "", "a key that opens it")
    verify.add_argument("--trusted", type=Path, action="append", metavar="FILE", help="a vendor's public key")

    rekey = command("rekey", _rekey, "change who can open a file", "FILE", "an encrypted file")
    _add_keys(rekey, "", "a key that opens it now")
    _add_keys(rekey, "new-", "a new recipient; may be repeated")
    rekey.add_argument("--keep", action="store_true", help="keep the present recipients too")
    rekey.add_argument("--remove", type=int, action="append", metavar="N", help="keep all but recipient N of `inspect`")
    rekey.add_argument("--output", type=Path, help="default: in place")


def _add_keys(parser: argparse.ArgumentParser, prefix: str, about: str) -> None:
    default = "" if prefix else f" (default: ${KEY_VARIABLE})"
    parser.add_argument(f"--{prefix}key-file", type=Path, action="append", metavar="FILE", help=about + default)
    parser.add_argument(f"--{prefix}passphrase", action="store_true", help="ask for a passphrase")


def _keys(files: list[Path] | None, asks: bool, new: bool) -> list[Any] | None:
    keys: list[Any] = list(files or ())
    if asks:
        text = getpass.getpass("New passphrase: " if new else "Passphrase: ")
        if new and getpass.getpass("Once more: ") != text:
            raise ModcacheError("the passphrases differ")
        keys.append(Passphrase(text))
    return keys or None


@contextlib.contextmanager
def _bar(action: str, total: int) -> Iterator[Progress]:
    lock = threading.Lock()
    with tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(min(count, total - bar.n))

        yield advance


def _require_replaceable(output: Path) -> None:
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ModcacheError(f"{output} exists and is not an encrypted file, so it is not overwritten")


def _keygen(options: argparse.Namespace) -> None:
    files: dict[Path, Any] = {options.path: generate_key()}
    if options.kind != "key":
        private = (PrivateKey if options.kind == "recipient" else SigningKey).generate()
        files = {options.path: private, Path(f"{options.path}.pub"): private.public_key()}
    if taken := next(filter(os.path.lexists, files), None):
        raise ModcacheError(f"{taken} exists, and a key file is never overwritten")
    for path, key in files.items():
        key.save(path)
        print(f"Wrote {path}{', to be kept secret' if key.secret else ', to be handed out'}.")


def _encrypt(options: argparse.Namespace) -> None:
    _require_replaceable(options.output)
    keys = _keys(options.key_file, options.passphrase, new=True)
    if keys is None and not os.environ.get(KEY_VARIABLE):
        raise ModcacheError(f"give --key-file or --passphrase, or set ${KEY_VARIABLE}; `keygen` makes a key")
    try:
        lifetime = None if options.expires_in is None else humanfriendly.parse_timespan(options.expires_in)
    except humanfriendly.InvalidTimespan:
        raise ModcacheError(f"{options.expires_in!r} is not a time; write one like 3600, 12h or 30d") from None
    sealing = container.Sealing.of(keys, lifetime, options.sign)
    state, entry = read_checkpoint(options.path, options.entry)
    renamed = state if options.keep_prefixes else without_prefixes(state)
    member = as_member(renamed)
    with _bar("encrypting", member.length) as progress:
        container.write(options.output, WEIGHTS, [member], sealing, progress)
    notes = [f" from the entry {entry}"] * bool(entry) + [", with prefixes removed"] * (list(renamed) != list(state))
    print(f"Wrote {options.output}: {len(state)} tensors{''.join(notes)}, {humanfriendly.format_size(member.length)}.")


def _inspect(options: argparse.Namespace) -> None:
    facts = container.inspect_encrypted(options.path)
    shown = {
        "holds": facts["kind"],
        "size": humanfriendly.format_size(facts["size"]),
        "created": facts["created"],
        "expired" if facts["expired"] else "expires": facts["expires"] or "never",
        **{f"recipient {number}": kind for number, kind in enumerate(facts["recipients"])},
        "signed by": facts["signer"] or "nobody",
    }
    print(json.dumps(facts) if options.json else tabulate(shown.items(), tablefmt="plain"))


def _verify(options: argparse.Namespace) -> None:
    keys = _keys(options.key_file, options.passphrase, new=False)
    with container.opening(options.path, keys, options.trusted) as opened, _bar("checking", opened.source.size) as bar:
        opened.check(bar)
    unchecked = " Its signature was not checked: pass --trusted." if opened.header.signature else ""
    print(f"{options.path} is whole.{' A trusted key has signed it.' if options.trusted else unchecked}")


def _rekey(options: argparse.Namespace) -> None:
    if options.output:
        _require_replaceable(options.output)
    count = len(container.inspect_encrypted(options.path)["recipients"])
    if not set(options.remove or ()) <= set(range(count)):
        raise ModcacheError(f"the file's recipients are numbered from 0 to {count - 1}")
    keep = [number for number in range(count) if number not in options.remove] if options.remove else options.keep
    key = _keys(options.key_file, options.passphrase, new=False)
    recipients = _keys(options.new_key_file, options.new_passphrase, new=True)
    with _bar("copying", options.path.stat().st_size) as progress:
        container.rekey(options.path, key, recipients, keep=keep, output=options.output, progress=progress)
    print(f"Wrote {options.output or options.path}.")
