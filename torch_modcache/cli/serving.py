"""`torch-modcache serve`."""

import argparse
import asyncio
import gc
import importlib.util
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch_modcache.cache.disk import parse_size
from torch_modcache.cli import arguments
from torch_modcache.encryption import container
from torch_modcache.encryption.header import MODEL
from torch_modcache.encryption.keys import VerifyKey, key_file_at, keys_from, opening_keys
from torch_modcache.errors import ModcacheError
from torch_modcache.options import Options
from torch_modcache.packing.reader import unpack
from torch_modcache.serving.addresses import DEFAULT, TOKEN_VARIABLE, Address, token_from
from torch_modcache.serving.limits import MOST_PROMPT_TOKENS, Limits
from torch_modcache.serving.listener import Listener
from torch_modcache.serving.permission import Permission
from torch_modcache.serving.sealing import seal


class _LimitOption(NamedTuple):
    flag: str
    read: Callable[[str], float]
    about: str


_LIMITS = {
    "request_bytes": _LimitOption("--max-request-size", parse_size, "default: 64MiB"),
    "answer_bytes": _LimitOption("--max-answer-size", parse_size, "default: 128MiB"),
    "requests": _LimitOption("--max-requests", int, "in flight (default: 64)"),
    "rows": _LimitOption("--max-batch", int, "rows of an input (default: 256)"),
    "prompt_tokens": _LimitOption("--max-prompt-tokens", int, "in a row (default: the model's context, up to 8192)"),
    "call_tokens": _LimitOption("--max-call-tokens", int, "in all rows of an input (default: 32768)"),
    "new_tokens": _LimitOption("--max-new-tokens", int, "default: 4096"),
    "cache_bytes": _LimitOption("--max-cache-size", parse_size, "of all running generations (default: 4GiB)"),
    "chat_bytes": _LimitOption("--chat-memory", parse_size, "for the earlier turns of chats, or 0 (default: 512MiB)"),
    "client_seconds": _LimitOption("--client-timeout", float, "for a caller who does not send or read (default: 60)"),
}
_UNITS = {parse_size: "SIZE", int: "N", float: "SECONDS"}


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
    for name, option in _LIMITS.items():
        command.add_argument(option.flag, dest=name, metavar=_UNITS[option.read], help=option.about)
    command.set_defaults(run=_serve)


def _serve(options: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("aiohttp", "orjson", "prometheus_client"))):
        raise ModcacheError("serving needs the extra [serve]: pip install 'torch-modcache[serve]'")
    from torch_modcache.serving.server import Server
    from torch_modcache.serving.service import Service

    seal()  # before any secret is read
    address, token = Address.parse(options.listen), token_from(options.token_file)
    if address.has_tls:
        raise ModcacheError("the server speaks plain HTTP; put a proxy in front of it for TLS")
    if not (address.is_local or token):
        raise ModcacheError(f"other machines can reach {address}, so give --token-file or set ${TOKEN_VARIABLE}")
    limits = _limits_among(options)
    keys = opening_keys(arguments.keys(options.key_file, options.passphrase, new=False))
    for path in filter(None, map(key_file_at, options.key_file or ())):
        if Path(path).stat().st_mode & 0o004:
            print(f"torch-modcache: every user can read {path}, and with it the model", file=sys.stderr)
    trusted = options.trusted and keys_from(options.trusted, VerifyKey)
    license_path = options.license and options.license.expanduser().absolute()
    with container.opening(arguments.source_of(options), keys, trusted, MODEL, license_path) as opened:
        model = unpack(opened.decrypt(), Options("auto", False, True, devices=options.device), False, opened.file_key)
    name = options.name or re.sub(r"[^\w.-]", "_", options.path.stem)
    limits.setdefault("prompt_tokens", min(model._contents.context or MOST_PROMPT_TOKENS, MOST_PROMPT_TOKENS))
    _log_to_standard_error()
    service = Service(model._contents, name, Limits(**limits), Permission(opened, keys, trusted, license_path).require)
    server = Server(service, token)
    gc.freeze()  # or each full collection would stop the server to visit all of torch's objects
    if not asyncio.run(_until_a_signal(server, Listener(address), name)):
        os._exit(0)  # nothing can interrupt a kernel, and the interpreter must not be torn down beneath one


def _limits_among(options: argparse.Namespace) -> dict[str, Any]:
    limits = {}
    for name, option in _LIMITS.items():
        if (text := getattr(options, name)) is not None:
            try:
                limits[name] = value = option.read(text)
            except ValueError:
                value = -1
            if not (value > 0 or (value == 0 and name == "chat_bytes")):
                raise ModcacheError(f"{option.flag} takes a {_UNITS[option.read]} above zero, not {text!r}")
    return limits


def _log_to_standard_error() -> None:
    logger, handler = logging.getLogger("torch_modcache.server"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


async def _until_a_signal(server: Any, listener: Listener, name: str) -> bool:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    return bool(await server.serve(listener, lambda: print(f"Serving {name} at {listener.address}.", flush=True)))
