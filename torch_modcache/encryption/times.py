"""When a file or a licence ends. Times are milliseconds since 1970."""

import math
import threading
import time
from datetime import UTC, date, datetime, timedelta

from torch_modcache.errors import ExpiredError

LATEST_TIME = 253_402_300_799_000  # the end of the year 9999
_DAY = 86_400_000
CLOCK_TOLERANCE = _DAY  # how far a reader's clock may lag behind the writer's, as with a wrong time zone

Duration = float | timedelta | None
End = datetime | date | str | timedelta | None


def now() -> int:
    return int(time.time() * 1000)


class Clock:
    """Follows the system's clock forwards. When that is set back, this one goes on counting from where it was."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start = now() - _uptime()

    def now(self) -> int:
        with self._lock:
            shown_by_the_system, uptime = now(), _uptime()
            self._start = max(self._start, shown_by_the_system - uptime)
            return self._start + uptime


def _uptime() -> int:
    """Nobody can set it. Linux's monotonic clock would stop while the machine is suspended."""
    seconds = time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()
    return int(seconds * 1000)


def require_begun(event: str, start: int, present: int) -> None:
    """Or else a clock that is set back far enough would make any expiry lie ahead."""
    if start > present + CLOCK_TOLERANCE:
        raise ExpiredError(f"{event} at {shown(start)}, but this machine's clock says {shown(present)}; set it right")


def moment(milliseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)


def shown(milliseconds: int) -> str:
    return f"{moment(milliseconds):%Y-%m-%d %H:%M:%S} UTC"


def milliseconds_of(duration: Duration) -> int | None:
    if duration is None:
        return None
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"expires_in is a number of seconds or a timedelta, not a {type(duration).__name__}")
    if not 0 < seconds * 1000 < LATEST_TIME - now() - _DAY:
        raise ValueError("expires_in must be above zero, and end before the year 10000")
    return math.ceil(seconds * 1000)


def time_of(end: End) -> int:
    """A date lasts to its end in UTC. A time without a zone is this machine's, as everywhere in Python."""
    if isinstance(end, str):
        end = _parsed(end.strip())
    if isinstance(end, timedelta):
        found = now() + end // timedelta(milliseconds=1)
    elif isinstance(end, datetime):
        found = int(end.timestamp() * 1000)
    elif isinstance(end, date):
        found = (end - date(1970, 1, 1)).days * _DAY + _DAY - 1
    else:
        raise TypeError(f"expires is a date, a datetime, ISO text or a timedelta, not a {type(end).__name__}")
    if found <= now():
        raise ValueError(f"expires must lie ahead, and it is now {shown(now())}")
    return min(found, LATEST_TIME)


def _parsed(text: str) -> date:
    try:
        return date.fromisoformat(text) if len(text) <= len("2027-12-31") else datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a date; write one like 2027-12-31 or 2027-12-31T18:00Z") from None
