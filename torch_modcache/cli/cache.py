"""`torch-modcache cache`."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from humanfriendly import format_size
from tabulate import tabulate

from torch_modcache.cache.archive import export_entries, import_entries
from torch_modcache.cache.disk import DiskStore, configured_limit, default_folder, parse_size
from torch_modcache.errors import ModcacheError


def add_commands(commands: Any) -> None:
    actions = commands.add_parser("cache", help="look at, shrink or carry the disk cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    for name, run, summary in [
        ("info", _info, "where the cache is, and how full"),
        ("list", _list, "every entry, most recently used first"),
        ("prune", _prune, "remove damaged entries, then the least recently used until the rest fit"),
        ("clear", _clear, "remove every entry"),
        ("export", _export, "write every entry to one file"),
        ("import", _import, "add the entries of such a file; they are native code, so import only what you trust"),
    ]:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("--dir", type=Path, help="default: $TORCH_MODCACHE_DIR, else the user's cache folder")
        action.add_argument("--json", action="store_true", help="print JSON")
        action.set_defaults(run=run)
        if name == "prune":
            action.add_argument("--max-size", metavar="SIZE", help="such as 500MB (default: the cache's limit)")
        if name in ("export", "import"):
            action.add_argument("file", type=Path)
        if name == "import":
            action.add_argument("--readable", action="store_true", help="let every user read them, as an image needs")


def _store(options: argparse.Namespace) -> DiskStore:
    return DiskStore(options.dir or default_folder(), configured_limit())


def _info(options: argparse.Namespace) -> None:
    store = _store(options)
    listings = store.listings()
    info: dict[str, Any] = {
        "folder": str(store.folder),
        "plans": sum(listing.name.startswith("plan") for listing in listings),
        "subgraphs": sum(listing.name.startswith("code") for listing in listings),
        "size": sum(listing.size for listing in listings),
        "limit": store.limit,
    }
    shown = {**info, "size": format_size(info["size"]), "limit": format_size(store.limit)}
    print(json.dumps(info) if options.json else tabulate(shown.items(), tablefmt="plain"))


def _list(options: argparse.Namespace) -> None:
    store = _store(options)
    rows = []
    for listing in store.listings():
        entry = store.get(listing.name, touch=False)
        header: dict[str, Any] = entry.header if entry else {"label": "(unreadable)", "parts": {}}
        rows.append(
            {
                "key": listing.name,
                "kind": listing.name.partition("-")[0],
                "name": header["label"],
                "backend": header["parts"].get("back end"),
                "device": header["parts"].get("device"),
                "torch": header["parts"].get("torch version"),
                "size": listing.size,
                "last_used": datetime.fromtimestamp(listing.last_used).astimezone().isoformat(timespec="seconds"),
            }
        )
    if options.json:
        print(json.dumps(rows))
    elif rows:
        shown = [{**row, "key": row["key"][-8:], "size": format_size(row["size"])} for row in rows]
        print(tabulate(shown, "keys", disable_numparse=True))
    else:
        print(f"The cache in {store.folder} is empty.")


def _prune(options: argparse.Namespace) -> None:
    store = _store(options)
    limit = store.limit if options.max_size is None else parse_size(options.max_size)
    before = store.listings()
    for listing in before:
        store.get(listing.name, touch=False)  # removes it if it is damaged
    store.prune(limit)
    _print_removed(options, set(before) - set(store.listings()))


def _clear(options: argparse.Namespace) -> None:
    _print_removed(options, _store(options).prune(0))


def _export(options: argparse.Namespace) -> None:
    count = len(export_entries(_store(options), options.file))
    print(json.dumps({"exported": count}) if options.json else f"Entries exported: {count}.")


def _import(options: argparse.Namespace) -> None:
    def fail(problem: str) -> None:
        raise ModcacheError(problem)

    store = DiskStore(options.dir or default_folder(), configured_limit(), fail)
    names = import_entries(store, options.file)
    if options.readable:
        store.folder.chmod(0o755)
        for name in names:
            (store.folder / name).chmod(0o644)
    print(json.dumps({"imported": len(names)}) if options.json else f"Entries imported: {len(names)}.")


def _print_removed(options: argparse.Namespace, listings: Any) -> None:
    count, size = len(listings), sum(listing.size for listing in listings)
    print(
        json.dumps({"removed": count, "size": size})
        if options.json
        else f"Entries removed: {count} ({format_size(size)})."
    )
