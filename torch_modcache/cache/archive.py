"""A cache's entries in one zip file, to carry them to another machine or into an image."""

import os
import tempfile
import zipfile
import zlib
from pathlib import Path

from torch_modcache.cache.disk import ENTRY_NAME, LIMIT_VARIABLE, DiskStore, decode_entry, encode_entry
from torch_modcache.errors import DamagedFileError


def export_entries(store: DiskStore, path: Path) -> list[str]:
    entries = ((listing.name, store.get(listing.name, touch=False)) for listing in reversed(store.listings()))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with zipfile.ZipFile(partial := Path(folder, "archive"), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, entry in entries:
                if entry:
                    archive.writestr(name, encode_entry(name, entry))
        if not archive.namelist():
            raise ValueError(f"the cache in {store.folder} has no entries to export")
        os.replace(partial, path)
    return archive.namelist()


def import_entries(store: DiskStore, path: Path) -> list[str]:
    """Adds all of them, or none."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if not members or not all(ENTRY_NAME.fullmatch(member.filename) for member in members):
                raise zipfile.BadZipFile("it holds other files")
            if sum(member.file_size for member in members) > store.limit:
                raise ValueError(f"{path} holds more than fits in the cache; raise {LIMIT_VARIABLE}")
            entries = {member.filename: decode_entry(member.filename, archive.read(member)) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DamagedFileError(f"{path} is not as `cache export` wrote it: {error}") from None
    if damaged := [name for name, entry in entries.items() if not entry]:
        raise DamagedFileError(f"{path} has a damaged entry, {damaged[0]}")
    for name, entry in entries.items():
        assert entry
        store.put(name, entry)
    return list(entries)
