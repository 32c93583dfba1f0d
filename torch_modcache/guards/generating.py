"""Whether this thread is inside a model's `generate`, where sizes change on every call and caches grow."""

import threading
from typing import Any


class _Thread(threading.local):
    caches: Any = None  # the GrowingCaches of the innermost `generate`


current = _Thread()
