"""The commands that make keys, encrypted files and licences, and that look into them."""

import argparse
import contextlib
import json
import os
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import humanfriendly
from tabulate import tabulate
from tqdm import tqdm

from torch_modcache import internals
from torch_modcache.cli import arguments
from torch_modcache.encryption import container, times
from torch_modcache.encryption.checkpoints import read_checkpoint
from torch_modcache.encryption.files import reading
from torch_modcache.encryption.folder_contents import FolderContents, read_folder
from torch_modcache.encryption.header import WEIGHTS
from torch_modcache.encryption.issuing import issue_license
from torch_modcache.encryption.keys import KEY_VARIABLE, PrivateKey, SigningKey, generate_key
from torch_modcache.encryption.licenses import MARK, License
from torch_modcache.encryption.names import without_prefixes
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
    arguments.add_keys(encrypt, "", "a key or a customer's public key; may be repeated")
    arguments.add_expiry(encrypt, required=False)
    encrypt.add_argument("--sign", type=Path, metavar="FILE", help="a signing key")
    encrypt.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="also take a folder's files that match, such as 'LICENSE*'; may be repeated",
    )
    encrypt.add_argument("--entry", help="which of a checkpoint's state_dicts to take")
    encrypt.add_argument(
        "--keep-prefixes", action="store_true", help=f"keep `module.` and `{internals.COMPILED_CHILD}.` in names"
    )
    encrypt.add_argument(
        "--remove-prefix", action="append", default=[], metavar="PREFIX", help="such as Lightning's `model.`"
    )

    issue = command("license", _license, "let one customer open a file until a date", "FILE", "an encrypted file")
    arguments.add_keys(issue, "", "a key that opens it")
    issue.add_argument("--to", type=Path, required=True, metavar="FILE", help="the customer's public key")
    issue.add_argument("--name", default="", help="the customer's name")
    arguments.add_expiry(issue, required=True)
    issue.add_argument("--sign", type=Path, required=True, metavar="FILE", help="a signing key")
    issue.add_argument("--output", type=Path, required=True, metavar="FILE")

    inspect = command(
        "inspect", _inspect, "show what a file tells without a key", "FILE", "an encrypted file or a licence"
    )
    inspect.add_argument("--json", action="store_true", help="print JSON")

    verify = command("verify", _verify, "check every byte of a file", "FILE", "an encrypted file")
    arguments.add_keys(verify, "", "a key that opens it")
    verify.add_argument("--trusted", type=Path, action="append", metavar="FILE", help="a vendor's public key")
    verify.add_argument("--license", type=Path, metavar="FILE", help="a licence, which goes with the customer's key")

    rekey = command("rekey", _rekey, "change who can open a file", "FILE", "an encrypted file")
    arguments.add_keys(rekey, "", "a key that opens it now")
    arguments.add_keys(rekey, "new-", "a new recipient; may be repeated")
    rekey.add_argument("--keep", action="store_true", help="keep the present recipients too")
    rekey.add_argument("--remove", type=int, action="append", metavar="N", help="keep all but recipient N of `inspect`")
    rekey.add_argument("--output", type=Path, help="default: in place")


@contextlib.contextmanager
def _bar(action: str, total: int) -> Iterator[Progress]:
    lock = threading.Lock()
    with tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(min(count, total - bar.n))

        yield advance


def _keygen(options: argparse.Namespace) -> None:
    if options.path == arguments.STANDARD or options.path.is_fifo() or options.path.is_char_device():
        raise ModcacheError("a key is written only to a new file of its own, and not to a pipe or the terminal")
    path = options.path.expanduser()
    files: dict[Path, Any] = {path: generate_key()}
    if options.kind != "key":
        private = (PrivateKey if options.kind == "recipient" else SigningKey).generate()
        files = {path: private, Path(f"{path}.pub"): private.public_key()}
    if taken := next(filter(os.path.lexists, files), None):
        raise ModcacheError(f"{taken} exists, and a key file is never overwritten")
    with contextlib.ExitStack() as undo:  # half a pair would block the next try
        for path, key in files.items():
            key.save(path)
            undo.callback(path.unlink)
        undo.pop_all()
    for path, key in files.items():
        print(f"Wrote {path}{', to be kept secret' if key.secret else ', to be handed out'}.")


def _encrypt(options: argparse.Namespace) -> None:
    container.require_replaceable_by_encrypted(options.output)
    source, end = arguments.source_of(options), arguments.expiry(options)
    keys = arguments.keys(options.key_file, options.passphrase, new=True)
    if keys is None and not os.environ.get(KEY_VARIABLE):
        raise ModcacheError(f"give --key-file or --passphrase, or set ${KEY_VARIABLE}; `keygen` makes a key")
    sealing = container.Sealing.of(keys, None, options.sign, end)
    if isinstance(source, Path) and source.is_dir():
        if options.remove_prefix:
            raise ModcacheError("a folder keeps its names; --remove-prefix is for a single checkpoint")
        contents = read_folder(source, options.entry, options.include)
    elif options.include:
        raise ModcacheError("--include is for a folder")
    else:
        contents = FolderContents(*read_checkpoint(source, options.entry), extras={}, left_out=[], secrets=[])
    state, entry, extras = contents.state, contents.entry, contents.extras
    renamed = state if options.keep_prefixes else without_prefixes(state, options.remove_prefix)
    member = as_member(renamed | extras, extras)
    notes = [f" from the entry {entry}"] * bool(entry) + [", with prefixes removed"] * (list(renamed) != list(state))
    notes += [f", and the folder's {len(extras)} files"] * bool(extras)
    with arguments.destination(options.output) as output:
        with _bar("encrypting", member.length) as progress:
            container.write(output, WEIGHTS, [member], sealing, progress)
        print(
            f"Wrote {options.output}: {len(state)} tensors{''.join(notes)}, {humanfriendly.format_size(member.length)}."
        )
        if sealing.end:
            print(f"It expires at {times.shown(sealing.end)}.")
        if contents.left_out:
            print(f"Left out, as not needed to load the model (--include adds them): {', '.join(contents.left_out)}.")
        if contents.secrets:
            print(f"Left out, as keys or encrypted files: {', '.join(contents.secrets)}.")
        if renamed and not (extras or options.keep_prefixes) and all(name.startswith("model.") for name in renamed):
            print("Every name starts with `model.`. If that is Lightning's doing, pass --remove-prefix model.")


def _license(options: argparse.Namespace) -> None:
    source, end = arguments.source_of(options), arguments.expiry(options)
    keys = arguments.keys(options.key_file, options.passphrase, new=False)
    with arguments.destination(options.output) as output:
        facts = issue_license(
            source, keys, to=options.to, expires=end, sign=options.sign, output=output, name=options.name
        )
        print(
            f"Wrote {options.output}. It expires at {datetime.fromisoformat(facts['expires']):%Y-%m-%d %H:%M:%S} UTC."
        )
        if container.inspect_encrypted(source)["signer"] != facts["signer"]:
            print(f"This key has not signed the file itself, so the customer must pass {options.sign}.pub as trusted.")


def _inspect(options: argparse.Namespace) -> None:
    source = arguments.source_of(options)
    with reading(source) as file:
        is_license = MARK.encode() in file.read(0, min(file.size, 64))
    facts = License.read(source).facts() if is_license else container.inspect_encrypted(source)
    shown = {
        "holds": facts["kind"],
        **({"name": repr(facts["name"])} if is_license else {"size": humanfriendly.format_size(facts["size"])}),
        "created": facts["created"],
        "expired" if facts["expired"] else "expires": facts["expires"] or "never",
        **{f"recipient {number}": kind for number, kind in enumerate(facts.get("recipients", ()))},
        "signed by": facts["signer"] or "nobody",
    }
    print(json.dumps(facts) if options.json else tabulate(shown.items(), tablefmt="plain"))


def _verify(options: argparse.Namespace) -> None:
    source, keys = arguments.source_of(options), arguments.keys(options.key_file, options.passphrase, new=False)
    with (
        container.opening(source, keys, options.trusted, license=options.license, gives_contents=False) as opened,
        _bar("checking", opened.source.size) as bar,
    ):
        opened.check(bar)
    unchecked = " Its signature was not checked: pass --trusted." if opened.header.signature else ""
    print(f"{options.path} is whole.{' A trusted key has signed it.' if options.trusted else unchecked}")
    if (end := opened.header.terms.expires) is not None and end < times.now():
        print(f"It expired at {times.shown(end)}, so no loader opens it.")


def _rekey(options: argparse.Namespace) -> None:
    source: Any = arguments.source_of(options)
    if isinstance(source, bytes) and not options.output:
        raise ModcacheError("a pipe cannot be changed in place; give --output")
    facts = container.inspect_encrypted(source)
    count = len(facts["recipients"])
    if not set(options.remove or ()) <= set(range(count)):
        raise ModcacheError(f"the file's recipients are numbered from 0 to {count - 1}")
    keep = [number for number in range(count) if number not in options.remove] if options.remove else options.keep
    key = arguments.keys(options.key_file, options.passphrase, new=False)
    recipients = arguments.keys(options.new_key_file, options.new_passphrase, new=True)
    with arguments.destination(options.output or options.path) as output:
        with _bar("copying", facts["size"]) as progress:
            container.rekey(source, key, recipients, keep=keep, output=output, progress=progress)
        print(f"Wrote {options.output or options.path}.")
