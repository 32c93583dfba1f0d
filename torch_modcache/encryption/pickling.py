"""Ray, Dask and Spark pickle whatever a task refers to, so a secret can be pickled without its owner having asked."""

import warnings

from torch_modcache.errors import ModcacheWarning


def warn_of_pickling(holder: str, secret: str) -> None:
    """Not an error, since a pickle for `multiprocessing` or `torch.save` may be meant.

    The filter that docs/ray.md gives matches the message's first word.
    """
    warnings.warn(
        f"pickling {holder} writes {secret} unencrypted; give another process the file's path, and open it there",
        ModcacheWarning,
        stacklevel=3,
    )
