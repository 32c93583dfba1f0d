"""Starts Python programs as forks of a process that has imported torch, which saves each of them seconds.

Such a program is a child of the caller, with the descriptors, folder and environment that `Popen` was given. It differs
from a new interpreter in what has been imported, and it shares its server's hash seed and addresses.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

# Python and torch read these once, as they start.
_STARTUP_VARIABLES = ("PYTHONHASHSEED", "PYTHONWARNINGS", "OMP_NUM_THREADS", "ATEN_", "TORCH_LOGS", "CXX", "LD_")
_PR_SET_CHILD_SUBREAPER = 36
_MOST_BYTES, _MOST_DESCRIPTORS = 2**17, 16
# At Python's default, collections take up to a tenth of the time of imports and compiles.
OBJECTS_BETWEEN_COLLECTIONS = 10_000


class ForkServer:
    """It starts when it is first needed, and ends with its owner."""

    def __init__(self, *modules):
        self._modules, self._owner, self._lock = modules, os.getpid(), threading.Lock()
        self._environment, self._connection = dict(os.environ), None

    @classmethod
    def copy_of_this_process(cls):
        server = cls()
        server._connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            far_end.close()
            return server
        server._connection.close()
        with open(os.devnull, "r+b") as nothing:  # or whoever reads the owner's output would wait for the server
            for number in range(3):
                os.dup2(nothing.fileno(), number)
        _serve(far_end)

    def popen(self, command, **options):
        """As `subprocess.Popen`. It starts a new process wherever a fork cannot stand in for one."""
        is_alike = _startup_settings(options.get("env") or os.environ) == _startup_settings(self._environment)
        if command[0] == sys.executable and is_alike and os.getpid() == self._owner:
            return _ForkedProcess(self, command, **options)
        return subprocess.Popen(command, **options)

    def run(self, command, input=None, capture_output=True, timeout=300, **options):
        """As `subprocess.run`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr") if capture_output else ("stdin",), subprocess.PIPE)
        with self.popen(command, **pipes, **options) as process:
            try:
                output, errors = process.communicate(input, timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def as_subprocess_module(self):
        """To put in the place of that module, where the package starts a process."""
        return types.SimpleNamespace(**{**vars(subprocess), "Popen": self.popen, "run": self.run})

    def _fork(self, request, descriptors):
        with self._lock:
            self._connection = self._connection or self._start()
            with _adopting_orphans():
                socket.send_fds(self._connection, [json.dumps(request, default=os.fspath).encode()], descriptors)
                reply = self._connection.recv(_MOST_BYTES)
        assert reply, "the fork server has ended"
        return int(reply)

    def _start(self):
        connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(far_end.fileno()), *self._modules],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                env={**self._environment, "PYTHONPATH": ""},
            )
        return connection


def _startup_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(_STARTUP_VARIABLES)}


@contextlib.contextmanager
def _adopting_orphans():
    """The server orphans each fork, which makes it a child that this process can wait for."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class _ForkedProcess(subprocess.Popen):
    def __init__(self, server, command, **options):
        self._server = server
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        standard = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        descriptors = {number: number if ours == -1 else ours for number, ours in enumerate(standard)}
        descriptors |= {number: number for number in given["pass_fds"]}
        request = {
            "arguments": given["args"][1:],
            "folder": given["cwd"] or os.getcwd(),
            "environment": dict(given["env"] or os.environ),
            "descriptors": list(descriptors),
            "has_own_session": given["start_new_session"],
            "has_own_group": given["process_group"] == 0,
        }
        self.pid, self._child_created = self._server._fork(request, list(descriptors.values())), True
        pipe_ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in pipe_ends))


def _serve(connection):
    """Never returns. Each fork ends as its program does, by way of the interpreter's usual exit."""
    gc.freeze()  # or each fork's collections would copy every page
    while True:
        message, descriptors, *_ = socket.recv_fds(connection, _MOST_BYTES, _MOST_DESCRIPTORS)
        if not message:
            os._exit(0)
        reading, writing = os.pipe()
        if not (parent := os.fork()):
            if os.fork():
                os._exit(0)
            break
        for number in (writing, *descriptors):
            os.close(number)
        os.waitpid(parent, 0)
        with open(reading, "rb") as pid:
            connection.send(pid.read())

    request = json.loads(message)
    if request["has_own_session"]:
        os.setsid()
    elif request["has_own_group"]:
        os.setpgid(0, 0)
    os.write(writing, str(os.getpid()).encode())
    for number in (reading, writing, connection.detach()):
        os.close(number)
    _renumber(descriptors, request["descriptors"])
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    _run_as_python_would(request["arguments"])
    sys.exit()


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember that their files could seek.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering=bool(os.environ.get("PYTHONUNBUFFERED")))


def _run_as_python_would(arguments):
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    # `multiprocessing` has given the server's main module the second name.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-c", source, *rest] | ["-P", "-c", source, *rest]:
            sys.argv[:] = ["-c", *rest]
            exec(source, vars(main))
        case ["-m", module, *rest]:
            sys.argv[:] = [module, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv[:], main.__file__ = arguments, os.path.abspath(script)
            sys.path.insert(0, os.path.dirname(main.__file__))
            exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    _serve(socket.socket(fileno=int(sys.argv[1])))
