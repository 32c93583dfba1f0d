"""Keeps code that holds weights in the disk cache, encrypted."""

import hmac
from collections.abc import Mapping

import torch

from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.encryption import segments
from torch_modcache.encryption.container import Member
from torch_modcache.encryption.files import reading
from torch_modcache.encryption.recipients import derive
from torch_modcache.plan.graph import Binder, Function
from torch_modcache.reporting.journal import EventKind, Journal
from torch_modcache.spans import span_of
from torch_modcache.tensor_bytes import bytes_of


class EncryptedCodeCache:
    def __init__(self, secret: bytes, store: DiskStore, journal: Journal) -> None:
        self._naming_key, self._key = derive(secret, b"modcache cache names"), derive(secret, b"modcache cache")
        self._store, self._journal = store, journal

    def wrap(self, binder: Binder, facts: Mapping[str, str]) -> Binder:
        """A binder that builds only what the cache lacks. `facts` say what the code is, and what it is for."""

        def bind(weights: Mapping[int, torch.Tensor], sizes: Mapping[str, int], saved: bytes | None = None) -> Function:
            name = self._name(facts, weights)
            if entry := self._store.get(name):
                try:
                    function = binder(weights, sizes, self._open(name, entry))
                    self._journal.note(EventKind.CACHE, "its engine came from the encrypted cache", facts["label"])
                    return function
                except Exception:  # a new driver may refuse it
                    self._store.remove(name)
            function = binder(weights, sizes, None)
            data = getattr(function, "serialize", lambda: None)()
            if data and name == self._name(facts, weights):  # they may have changed during the build
                sealed = memoryview(bytearray(segments.sealed_length(len(data))))
                segments.encrypt(self._key, name.encode(), *Member.of(data), sealed)
                header = {"label": f"{facts['label']} (encrypted)", "parts": facts, "length": len(data)}
                self._store.put(name, Entry(header, bytes(sealed)))
            return function

        return bind

    def _name(self, facts: Mapping[str, str], weights: Mapping[int, torch.Tensor]) -> str:
        """Keyed, so that the name does not tell whether the cache holds some known weights."""
        mac = hmac.new(self._naming_key, repr((sorted(facts.items()), list(weights))).encode(), "sha256")
        for tensor in weights.values():
            mac.update(bytes_of(span_of(tensor)))
        return f"code-{mac.hexdigest()[:48]}"

    def _open(self, name: str, entry: Entry) -> bytes:
        plain = memoryview(bytearray(entry.header["length"]))
        with reading(entry.payload) as source:
            segments.decrypt(self._key, name.encode(), len(plain), source.read_into, plain)
        return bytes(plain)
