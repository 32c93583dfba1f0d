"""`torch-modcache pack`."""

import argparse
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import humanfriendly

from torch_modcache.cli import arguments
from torch_modcache.cli.published import published_model
from torch_modcache.encryption import container
from torch_modcache.encryption.keys import KEY_VARIABLE, generate_key
from torch_modcache.errors import ModcacheError
from torch_modcache.packing.reader import load
from torch_modcache.packing.writer import pack

_MOST_ERROR = 0.5  # no precision costs that much


def add_commands(commands: Any) -> None:
    summary = "compile, check and encrypt a published embedder or chat model, with its tokenizer"
    command = commands.add_parser("pack", help=summary, description=summary)
    command.add_argument("name", metavar="NAME_OR_FOLDER", help="a name on Hugging Face, or a model's folder")
    command.add_argument("output", type=Path, metavar="OUTPUT")
    arguments.add_keys(command, "", "a key or a customer's public key; may be repeated")
    command.add_argument("--precision", choices=("bf16", "int8", "int4"), help="default: that of the weights")
    arguments.add_expiry(command, required=False)
    command.add_argument("--sign", type=Path, metavar="FILE", help="a signing key, which licences need")
    command.set_defaults(run=_pack)


def _pack(options: argparse.Namespace) -> None:
    keys, end = arguments.keys(options.key_file, options.passphrase, new=True), arguments.expiry(options)
    if keys is None and not os.environ.get(KEY_VARIABLE):
        raise ModcacheError(f"give --key-file or --passphrase, or set ${KEY_VARIABLE}; `keygen` makes a key")
    sealing = container.Sealing.of(keys, None, options.sign, end)  # a bad argument shows before the slow work
    container.require_replaceable_by_encrypted(options.output)
    with (
        arguments.destination(options.output) as output,
        tempfile.TemporaryDirectory(dir=output.parent) as folder,
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}")
        model = published_model(options.name, options.precision)
        print(f"Warming up {options.name}.", flush=True)
        model.warm_up()
        # The vendor may hold only the customers' public keys, so the file is tried under a key of its own.
        trial, own_key = Path(folder, "trial"), generate_key()
        pack(model.fast, trial, own_key, sign=options.sign, expires=end, tokenizer=model.tokenizer)
        error = model.error_of(load(trial, own_key))
        print(f"Against the plain model, {error.description}.")
        if not error.share <= _MOST_ERROR:
            raise ModcacheError("the packed model is too far from the plain one, so nothing was written")
        container.rekey(trial, own_key, sealing.keys)
        size = humanfriendly.format_size(trial.stat().st_size)
        os.replace(trial, output)
        print(f"Wrote {options.output}: {size}.")
