"""Two threads with half the cores each, for when batches wait.

The server's Python and its callers need a core now and then. All threads of one call would stand still meanwhile,
where the other stream goes on.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

STREAMS = 2


def start_streams() -> ThreadPoolExecutor | None:
    """None: the cores cannot be shared out evenly."""
    threads, all_started = torch.get_num_threads(), threading.Barrier(STREAMS)
    if threads % STREAMS:
        return None

    def take_a_share() -> None:
        torch.get_num_threads()  # or torch would set this thread up later, and undo the next line
        torch.set_num_threads(threads // STREAMS)
        all_started.wait()

    streams = ThreadPoolExecutor(STREAMS, "modcache stream")
    for started in [streams.submit(take_a_share) for _ in range(STREAMS)]:
        started.result()
    torch.set_num_threads(threads)  # the number is each thread's own, but also the default for new ones
    return streams
