"""Starts `torch-modcache serve` on a socket or a loopback port of its own."""

import asyncio
import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
from typing import NamedTuple
from unittest import mock

import orjson
from helpers import WITH_TORCH
from prometheus_client.parser import text_string_to_metric_families

import torch_modcache as modcache
from torch_modcache.batching.joining import Call
from torch_modcache.serving.addresses import Address
from torch_modcache.serving.limits import Limits
from torch_modcache.serving.listener import Listener
from torch_modcache.serving.protocol import NAMES
from torch_modcache.serving.server import Server
from torch_modcache.serving.service import Service


class Running(NamedTuple):
    process: subprocess.Popen
    address: str


@contextlib.contextmanager
def served(path, *options, listen="127.0.0.1:0", launcher=(sys.executable, "-m", "torch_modcache")):
    command = [*launcher, "serve", path, "--listen", listen, *options]
    with WITH_TORCH.popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Running(process, process.stdout.readline().strip().removesuffix(".").partition(" at ")[2])
        finally:
            process.terminate()
    assert process.returncode == 0


class InThisProcess:
    """The same server on a thread, which starts at once, and whose model a test can reach."""

    def __init__(self, path, key, token=None, listen="127.0.0.1:0", **limits):
        self.model = modcache.load(path, key)
        self.service = Service(self.model._contents, "model", Limits(**limits), lambda: None)
        self._server, listener = Server(self.service, token), Listener(Address.parse(listen))
        self.address, self._loop, has_started = str(listener.address), asyncio.new_event_loop(), threading.Event()
        serving = self._server.serve(listener, has_started.set)
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[serving], daemon=True)
        self._thread.start()
        assert has_started.wait(20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.begin_to_stop()
        self._thread.join(20)
        assert not self._thread.is_alive()
        self._loop.close()

    def begin_to_stop(self):
        self._loop.call_soon_threadsafe(self._server.stop)

    def send(self, path, body=None, headers=()):
        """Returns the connection, whose answer is still to be read."""
        connection = http.client.HTTPConnection(self.address, timeout=20)
        body = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        """The status and the JSON, which must be strict."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            assert response.getheader("Content-Type") == "application/json"
            return response.status, orjson.loads(response.read())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.service.metrics.text().decode())
        samples = (one for family in families for one in family.samples if one.name == f"modcache_{name}")
        return sum(one.value for one in samples if labels.items() <= one.labels.items())

    def assert_compiled(self):
        assert self.metric("compiled_calls_total") > 0 == self.metric("eager_calls_total")

    @contextlib.contextmanager
    def held_up(self):
        """The model is busy with one long call meanwhile."""
        queue, has_begun, may_go_on = self.service._queues[Call], threading.Event(), threading.Event()

        def long_round():
            has_begun.set()
            may_go_on.wait(20)
            yield from ()

        with mock.patch.multiple(queue, round=long_round, _waiting=[None]):
            self.service._worker._inbox.put([])
            assert has_begun.wait(20)
        try:
            yield
        finally:
            may_go_on.set()


def eventually(condition):
    end = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def as_input(name, tensor):
    return {"name": name, "datatype": NAMES[tensor.dtype], "shape": list(tensor.shape), "data": tensor.tolist()}


def run_jobs(queue, jobs):
    """Runs a queue of the server's until it is idle. Returns what each job has reported, and each call's rows."""
    reports, rows = [[] for _ in jobs], []
    for job, own in zip(jobs, reports, strict=True):
        job.report = own.append
        queue.add(job)
    while queue.is_busy:
        rows += queue.round()
    return reports, rows
