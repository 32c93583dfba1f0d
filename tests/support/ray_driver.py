"""What the tests do on a Ray cluster. Only `ray_cluster.Cluster` starts this script.

It is `__main__`, so Ray sends its classes and those of the page by value, as it does with a user's script.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
import time
import traceback
import urllib.error
import urllib.request
import warnings
from pathlib import Path

import numpy as np
import ray
import ray.data
import ray_cluster
import torch
from ray import serve

import torch_modcache as modcache

STORE_BYTES = 80 * 2**20  # Ray takes no less than 75 MiB
PATIENCE_SECONDS = 240
FOLDER = Path(sys.argv[1])
page = {"__name__": "__main__"}


def start():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray runs only in a network namespace of its own"
    assert ray.__version__.startswith(ray_cluster.RELEASE), "this release may have probes that are not turned off"
    assert ray_cluster.WITHOUT_PROBES.items() <= os.environ.items()
    assert (Path.home() / ray_cluster.CLUSTER_CONFIG).exists()
    (FOLDER / "plasma").mkdir()
    ray.init(
        address="local",
        num_cpus=3,  # two for a recipe's workers, and one for Ray Data's own tasks
        include_dashboard=False,
        object_store_memory=STORE_BYTES,
        object_spilling_directory=str(FOLDER / "spilled"),
        _node_ip_address="127.0.0.1",
        _plasma_directory=str(FOLDER / "plasma"),
        _temp_dir=str(FOLDER / "ray"),
        **ray_cluster.WITHOUT_ACCELERATORS,
    )


def run_block(words, files=""):
    exec(ray_cluster.block_with(words).replace("/srv/model", files), page)


def state_of(model):
    report = modcache.report(model)
    return {
        "process": os.getpid(),
        "threads": torch.get_num_threads(),
        "work": report.traces + report.compiles,
        "compiled_calls": report.compiled_calls,
        "eager_calls": report.eager_calls,
        "share": report.compiled_share,
        "code": " ".join(sorted({f"{part.backend} {part.origin}" for part in report.subgraphs})),
        "has_compilers": "torch._dynamo" in sys.modules or "torch._inductor" in sys.modules,
    }


def score(files, features, fatal_id):
    """The recipe for Ray Data. The first worker to meet `fatal_id` is killed before it hands that batch back."""
    run_block("class Model")
    run_block("class Scorer")
    victim, survivors_gate = Path(files, "victim"), Path(files, "restarted")

    class Observed(page["Scorer"]):
        def __init__(self, *paths):
            self.is_restarted = ray.get_runtime_context().was_current_actor_reconstructed
            super().__init__(*paths)

        def __call__(self, batch):
            before = state_of(self.model)
            result = super().__call__(batch)
            if self.is_restarted:
                survivors_gate.touch()
            elif victim.exists():
                wait_until(survivors_gate.exists)  # or the other worker might finish the job alone
            elif fatal_id in batch["id"]:
                victim.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            state = state_of(self.model) | {"is_restarted": self.is_restarted}
            state |= {name: state[name] - before[name] for name in ("compiled_calls", "eager_calls")}
            return result | {"state": np.array([json.dumps(state | {"rows": len(batch["id"])})] * len(batch["id"]))}

    features = np.array(features, np.float32)
    blocks = np.array_split(np.arange(len(features)), range(129, len(features), 129))
    dataset = ray.data.from_numpy([features[ids] for ids in blocks]).zip(ray.data.range(len(features)))
    page.update(Scorer=Observed, dataset=dataset.rename_columns({"data": "features"}).materialize())
    run_block("map_batches", files)
    rows = page["scored"].take_all()
    return {
        "victim": int(victim.read_text()),
        "ids": [int(row["id"]) for row in rows],
        "scores": [row["scores"].tolist() for row in rows],
        "states": [json.loads(row["state"]) for row in rows],
    }


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 2
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return result


def deploy(files):
    """The recipe for Ray Serve."""
    run_block("class Replica")

    class Observed(page["Replica"]):
        async def __call__(self, request):
            if "die" in request.query_params:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"scores": await super().__call__(request), **state_of(self.model)}

    page["Replica"] = Observed
    run_block("serve.run", files)


def post(features, query=""):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:8000/{query}", json.dumps(features).encode()) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return {"status": error.code}


def answers_of_replicas(features, known=()):
    """Posts until two replicas have answered, and one of them is not among the `known` processes."""
    answers = []

    def ask():
        answers.append(post(features))
        processes = {answer["process"] for answer in answers if "process" in answer}
        return len(processes) >= 2 and processes - set(known)

    wait_until(ask)
    return answers


def stop_serving():
    serve.shutdown()


def open_in_a_worker(path, key, license, trusted):
    """The error that reaches the driver."""
    run_block("class Replica")
    try:
        ray.get(ray.remote(page["Replica"]).remote(path, key, license, trusted).__ray_ready__.remote())
    except ray.exceptions.RayError as error:
        return str(error)


def miss_in_a_worker(cache, backend):
    """With no warm-up, and off the main thread, as in a replica or an actor with `max_concurrency`."""
    run_block("class Model")
    make_model = page["Model"]

    @ray.remote(num_cpus=2, max_concurrency=2)
    class Worker:
        @torch.no_grad()
        def run(self):
            forks = []
            os.register_at_fork(after_in_parent=lambda: forks.append(1))
            warnings.simplefilter("error", modcache.ModcacheWarning)
            model, features = make_model().eval(), torch.randn(8, 16)
            fast = modcache.wrap(model, cache=cache, backend=backend)
            for _ in range(3):
                torch.testing.assert_close(fast(features), model(features))
                modcache.wait(fast)
            if backend == "auto":  # the compiler process stays until it has been idle for a while
                wait_until(lambda: not any(path.read_text() for path in Path("/proc/self/task").glob("*/children")))
            return state_of(fast) | {
                "forks": len(forks),
                "events": sorted({event.kind for event in modcache.report(fast).events}),
                "ignores_children": signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN,
            }

    return ray.get(Worker.remote().run.remote())


def send_by_mistake(files):
    """Sends each secret object to a task, in its closure and as its argument. Returns what the user is told."""
    run_block("class Model")
    os.chdir(files)
    secrets = {
        "wrapper": modcache.wrap(page["Model"](), weights="weights.enc", key="weights.key", cache=False),
        "packed": modcache.load("model.enc", "acme.key", license="acme.license", trusted="signing.key.pub"),
        "key": modcache.Key.from_text(Path("weights.key").read_text()),
        "private": modcache.PrivateKey.from_text(Path("acme.key").read_text()),
    }
    os.chdir(Path.home())

    def in_closure(secret):
        return ray.remote(lambda: id(secret)).remote()

    def as_argument(secret):
        return ray.remote(lambda given: id(given)).remote(secret)

    def outcome(send, secret):
        try:
            ray.get(send(secret))
        except Exception as error:
            traceback.print_exc()  # into the output, which is searched too
            return f"refused: {error.__cause__ or error}"
        return "sent"

    return {name: [outcome(send, one) for send in (in_closure, as_argument)] for name, one in secrets.items()}


def leak(files):
    """Puts plaintext in each place that `search` looks at."""
    state = modcache.load_encrypted(f"{files}/weights.enc", f"{files}/weights.key")
    weights = {name: tensor.numpy() for name, tensor in state.items()}
    # Twice what the store holds, so that some are spilled.
    page["kept"] = [ray.put((weights, np.zeros(STORE_BYTES // 8, np.uint8))) for _ in range(16)]
    ray.get(ray.remote(lambda: len(weights)).remote())  # a closure goes to the control store
    variables = {"TORCH_MODCACHE_KEY": Path(files, "weights.key").read_text().strip()}
    show_key = ray.remote(lambda: print(Path(files, "acme.key").read_text(), flush=True))
    ray.get(show_key.options(runtime_env={"env_vars": variables}).remote())
    wait_until(lambda: "modcache-private" in (FOLDER / "driver.log").read_text())  # Ray passes a worker's output on


def search(needles):
    """The names of the needles that each place holds."""
    needles = {name: bytes.fromhex(text) for name, text in needles.items()}
    raylet, control_store = process_named("raylet"), process_named("gcs_server")
    session = (FOLDER / "ray/session_latest").resolve()
    places = {
        # Its file has no name any more, so it is read where the raylet has mapped it.
        "object store": memory_of(raylet, is_shared=True),
        "raylet": memory_of(raylet),
        "control store": memory_of(control_store),
        "spilled objects": files_in(FOLDER / "spilled"),
        "session folder": files_in(session),
        "output": [(FOLDER / "driver.log").read_bytes()],
    }
    return {
        place: sorted({name for data in contents for name, needle in needles.items() if needle in data})
        for place, contents in places.items()
    }


def process_named(name):
    import psutil  # Ray brings it

    (process,) = (one.pid for one in psutil.process_iter(["name"]) if one.info["name"] == name)
    return process


def memory_of(process, is_shared=False):
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{process}/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            if permissions == ("rw-s" if is_shared else "rw-p"):
                start, stop = (int(address, 16) for address in span.split("-"))
                try:
                    yield os.pread(memory.fileno(), stop - start, start)
                except OSError:
                    assert not is_shared  # the process has freed it meanwhile


def files_in(folder):
    return (path.read_bytes() for path in folder.rglob("*") if path.is_file())


def attempts_to_leave():
    """The kernel counts each connection or datagram for which this namespace has no route."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    counters = dict(zip(names, values, strict=True))
    ipv6 = Path("/proc/net/snmp6")
    counters |= dict(map(str.split, ipv6.read_text().splitlines())) if ipv6.exists() else {}
    return int(counters["OutNoRoutes"]) + int(counters.get("Ip6OutNoRoutes", 0))


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    with open(descriptor, "w") as answers:
        start()
        for line in sys.stdin:
            scenario, arguments = json.loads(line)
            faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
            try:
                answer = {"result": globals()[scenario](**arguments)}
            except Exception:
                traceback.print_exc()
                answer = {}
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(answer), file=answers, flush=True)
