"""`torch-modcache serve`."""

import argparse
import asyncio
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from torch_modcache.cache.disk import parse_size
from torch_modcache.cli import arguments
from torch_modcache.encryption import container
from torch_modcache.encryption.header import MODEL
from torch_modcache.encryption.keys import VerifyKey, key_file_at, keys_from, opening_keys
from torch_modcache.errors import ModcacheError
from torch_modcache.options import Options
from torch_modcache.packing.reader import unpack
from torch_modcache.serving.addresses import DEFAULT, TOKEN_VARIABLE, Address, token_from
from torch_modcache.serving.permission import Permission
from torch_modcache.serving.sealing import seal
from torch_modcache.serving.service import Service


def add_commands(commands: Any) -> None:
    command = commands.add_parser("serve", help="hold a packed model in a sealed process, and give out only results")
    command.add_argument("path", type=Path, metavar="MODEL", help="what `pack` wrote")
    arguments.add_keys(command, "", "a key that opens it")
    command.add_argument("--license", type=Path, metavar="FILE", help="replace this file to renew it")
    command.add_argument("--trusted", type=Path, action="append", metavar="FILE", help="a vendor's public key")
    command.add_argument("--listen", default=DEFAULT, metavar="unix:PATH|HOST:PORT", help=f"default: {DEFAULT}")
    command.add_argument("--token-file", type=Path, metavar="FILE", help=f"default: ${TOKEN_VARIABLE}")
    command.add_argument("--name", help="the model's name in URLs (default: the file's, without its suffix)")
    command.add_argument("--device", action="append", metavar="NAME", help="may be repeated, in order of preference")
    command.add_argument("--max-request-size", default="64MiB", metavar="SIZE", help="default: 64MiB")
    command.add_argument("--max-requests", type=int, default=64, metavar="N", help="in flight (default: 64)")
    command.add_argument("--max-batch", type=int, default=256, metavar="N", help="rows of an input (default: 256)")
    command.add_argument("--max-new-tokens", type=int, default=4096, metavar="N", help="default: 4096")
    command.set_defaults(run=_serve)


def _serve(options: argparse.Namespace) -> None:
    if not importlib.util.find_spec("aiohttp"):
        raise ModcacheError("serving needs the extra [serve]: pip install 'torch-modcache[serve]'")
    from torch_modcache.serving.server import Limits, Server

    seal()  # before any secret is read
    address, token = Address.parse(options.listen), token_from(options.token_file)
    if address.has_tls:
        raise ModcacheError("the server speaks plain HTTP; put a proxy in front of it for TLS")
    if not (address.is_local or token):
        raise ModcacheError(f"other machines can reach {address}, so give --token-file or set ${TOKEN_VARIABLE}")
    limits = Limits(parse_size(options.max_request_size), options.max_requests)
    if min(*limits, options.max_batch, options.max_new_tokens) < 1:
        raise ModcacheError("each limit must be above zero")
    keys = opening_keys(arguments.keys(options.key_file, options.passphrase, new=False))
    for path in filter(None, map(key_file_at, options.key_file or ())):
        if Path(path).stat().st_mode & 0o004:
            print(f"torch-modcache: every user can read {path}, and with it the model", file=sys.stderr)
    trusted = options.trusted and keys_from(options.trusted, VerifyKey)
    license_path = options.license and options.license.expanduser().absolute()
    with container.opening(arguments.source_of(options), keys, trusted, MODEL, license_path) as opened:
        model = unpack(opened.decrypt(), Options("auto", False, True, devices=options.device), False, opened.file_key)
    name = options.name or re.sub(r"[^\w.-]", "_", options.path.stem)
    service = Service(model, name, options.max_batch, options.max_new_tokens)
    asyncio.run(Server(service, Permission(opened, keys, trusted, license_path), token, limits).serve(address))
