"""Ray, Dask and Spark pickle whatever a task refers to, so a secret would travel without its owner having asked."""

import multiprocessing.context
import weakref

_decrypted: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # a module may have no hash


def refuse_pickling(holder: str, advice: str = "give another process the file's path, and open it there") -> None:
    """Except for a child that `multiprocessing` is starting, which gets the pickle through a pipe."""
    if multiprocessing.context.get_spawning_popen() is None:
        raise TypeError(f"{holder} cannot be pickled, since a pickle is not encrypted; {advice}")


def note_as_decrypted(model: object) -> None:
    _decrypted[id(model)] = model


def is_decrypted(model: object) -> bool:
    return id(model) in _decrypted
