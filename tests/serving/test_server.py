"""The sealed process, with our own client and with Triton's."""

import http.client
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
import torch
from helpers import TESTS, WITH_TORCH, Forward, mlp, run_python, wrap
from language_models import GREEDY, language_model, prompt
from serving import InThisProcess, as_input, served
from torch import nn

import torch_modcache as modcache
from torch_modcache.cli import main

KEY, TOKEN = TESTS / "formats" / "not-secret.key", "a token that is not secret"
IDS, X = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.ones(1, 8)
BEARER = {"Authorization": f"Bearer {TOKEN}"}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), mlp()

    def forward(self, ids, extra=None, scale=1.0):
        scores = self.head(self.table(ids)) * scale + (extra["bias"] if extra else 0)
        return {
            "scores": scores,
            "parts": (scores.argmax(-1), scores.bfloat16() > 0),
            "rows": len(ids),
            "first": self.table.weight[0],
        }


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    fast = wrap(model := Scorer().eval(), dynamic=True, cache=False)
    with torch.no_grad():
        modcache.warmup(fast, IDS, scale=2.0)
        modcache.warmup(fast, IDS, {"bias": torch.ones(4)}, scale=3.0)
    modcache.pack(fast, folder / "scorer.enc", KEY)
    (folder / "token").write_text(TOKEN + "\r\n", "utf-8-sig")
    limits = ["--max-request-size", "100kB", "--max-batch", "50", "--max-requests", "9"]
    with served(folder / "scorer.enc", "--key-file", KEY, "--token-file", folder / "token", *limits) as server:
        yield model, server.address


def post(address, body, headers=BEARER, path="/v2/models/scorer/infer"):
    connection = http.client.HTTPConnection(address)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@pytest.mark.slow
def test_our_client_is_called_like_the_model(scorer):
    model, address = scorer
    run = modcache.connect(address, token=TOKEN)
    for args, kwargs in [((IDS.t(),), {"scale": 2.0}), ((IDS[:1], {"bias": torch.ones(4)}, 3.0), {})]:
        torch.testing.assert_close(run(*args, **kwargs), model(*args, **kwargs))
    with pytest.raises(modcache.InputMismatchError, match=r"scale: expected 2\.0"):
        run(IDS)
    with pytest.raises(IndexError, match="the model refuses"):
        run(IDS * 5, scale=2.0)
    with pytest.raises(modcache.ServerError, match="token"):
        modcache.connect(address)
    assert "ids: int64[s0, s1] on cpu, scale: 2.0" in run.signatures()[0] and not hasattr(run, "generate")
    calls = [torch.randint(10, (2 + n % 5, 3)) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda ids: run(ids, scale=2.0)["scores"], calls))
    torch.testing.assert_close(results, [model(ids, scale=2.0)["scores"] for ids in calls])


@pytest.mark.slow
@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client(scorer, binary):
    from tritonclient import http as triton

    model, address = scorer
    with triton.InferenceServerClient(address) as client:
        assert (
            client.is_server_live()
            and client.is_server_ready()
            and client.is_model_ready("scorer", headers=dict(BEARER))
        )
        assert not client.is_model_ready("other", headers=dict(BEARER))
        assert "binary_tensor_data" in client.get_server_metadata(dict(BEARER))["extensions"]
        about = client.get_model_metadata("scorer", "1", dict(BEARER))
        assert about["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        assert [one["name"] for one in about["outputs"]] == ["scores", "parts[0]", "parts[1]", "first"]
        ids = triton.InferInput("ids", [2, 3], "INT64").set_data_from_numpy(IDS.numpy(), binary)
        outputs = None if binary else [triton.InferRequestedOutput(name, False) for name in ("scores", "parts[1]")]
        result = client.infer(
            "scorer", [ids], outputs=outputs, request_id="7", parameters={"scale": 2.0}, headers=dict(BEARER)
        )
    expected = model(IDS, scale=2.0)
    numpy.testing.assert_allclose(result.as_numpy("scores"), expected["scores"], atol=1e-6)
    assert result.as_numpy("parts[1]").tolist() == expected["parts"][1].tolist() and result.get_response()["id"] == "7"


def request(**changes):
    return {
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": [2, 2], "data": [1, 2, 3, 4], **changes}],
        "parameters": {"scale": 2.0},
    }


BAD_REQUESTS = [
    (b"", 400, "must be JSON"),
    (b"[" * 50_000, 400, "must be JSON"),
    (b" " * 200_000, 413, "size"),
    ([], 400, "a JSON object"),
    ({}, 400, "inputs must be a list"),
    ({"inputs": [3]}, 400, "name"),
    ({**request(), "parameters": [1]}, 400, "parameters"),
    ({**request(), "parameters": {"scale": {"torch": "load"}}}, 400, "must be a number"),
    ({**request(), "parameters": {"modcache_call": '{"scale": {"torch": "load"}}'}}, 400, "malformed"),
    ({**request(), "parameters": {"generate": True}}, 400, "had not generated"),
    ({**request(), "outputs": [{"name": "table.weight"}]}, 400, "one of the names"),
    (request(datatype="BYTES"), 400, "datatype"),
    (request(shape=[2, -2]), 400, "shape"),
    (request(shape=[0, 2**40], data=[]), 400, "shape"),
    (request(shape=[60, 2], data=[1] * 120), 400, "50 at most"),
    (request(data=[1, 2, 3]), 400, "4 values"),
    (request(data=[1, 2, 3, 4.5]), 400, "4 values"),
    (request(data=[1, 2, 3, 99]), 400, "the model refuses"),
    (request(parameters={"binary_data_size": 32}), 400, "32 bytes"),
    (request(name="other"), 400, "expected"),
]


@pytest.mark.slow
def test_bad_requests_get_a_clear_refusal(scorer):
    _, address = scorer
    for body, status, message in BAD_REQUESTS:
        got, reply = post(address, body)
        assert (got, message in reply["error"], "Traceback" in reply["error"]) == (status, True, False), reply
    assert post(address, request(), {})[0] == 401 and post(address, request(), path="/v2/models/other/infer")[0] == 404
    assert post(address, request(), {**BEARER, "Inference-Header-Content-Length": "-1"})[0] == 400
    assert post(address, request())[0] == 200


def begin(address, body):
    """A request whose last byte is still to come."""
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v2/models/scorer/infer", body[:-1], {**BEARER, "Content-Length": str(len(body))})
    return connection


@pytest.mark.slow
def test_too_many_calls_in_flight(scorer):
    _, address = scorer
    waiting = [begin(address, body := json.dumps(request()).encode()) for _ in range(9)]
    time.sleep(0.3)
    assert post(address, body)[0] == 429
    for connection in waiting:
        connection.send(body[-1:])
    assert [connection.getresponse().status for connection in waiting] == [200] * 9


@pytest.mark.slow
def test_other_addresses_need_a_token(tmp_path):
    done = run_python("-m", "torch_modcache", "serve", tmp_path / "absent", "--listen", "0.0.0.0:0")
    assert b"give --token-file" in done.stderr


class Scaled(nn.Module):
    def forward(self, x, power, scale=1.0, extras=None, **others):
        return x**power * scale + (extras is not None) + others.get("shift", 0)


@pytest.mark.parametrize("given", [{"scale": 2.0}, {"shift": 1}, {"extras": []}])
def test_a_parameter_that_is_left_out_means_forwards_default(tmp_path, given):
    modcache.warmup(fast := wrap(model := Scaled()), X, 2, **given)
    modcache.pack(fast, path := tmp_path / "model.enc", KEY)
    with InThisProcess(path, KEY) as server:
        # `power` has no default, and only one value.
        calls = ({"inputs": [as_input("x", X)], "parameters": values} for values in ({"power": 2}, given))
        (_, refusal), (_, reply) = (server.ask("/v2/models/model/infer", call) for call in calls)
    assert re.match(f"{next(iter(given))}: expected .*; got nothing", refusal["error"])
    torch.testing.assert_close(torch.tensor([reply["outputs"][0]["data"]]), model(X, 2, **given))


@pytest.mark.slow
def test_generation_and_sigterm(tmp_path):
    (fast := wrap(model := language_model("llama"))).generate(**(inputs := prompt(1, 5)), **GREEDY)
    modcache.pack(fast, path := tmp_path / "llama.enc", KEY)
    with served(path, "--key-file", KEY, "--max-new-tokens", 300) as server:
        run = modcache.connect(server.address)
        assert torch.equal(run.generate(**inputs, **GREEDY), model.generate(**inputs, **GREEDY))
        sampled = {"do_sample": True, "seed": 3, "top_p": 0.9}
        assert torch.equal(run.generate(**inputs, **sampled), modcache.load(path, KEY).generate(**inputs, **sampled))
        rules = {"max_length": 30, "repetition_penalty": 1.5, "bad_words_ids": [[7], [8, 9]], "eos_token_id": None}
        assert torch.equal(run.generate(**inputs, **rules), model.generate(**inputs, **rules))
        for settings, message in [({"num_beams": 2}, "cannot follow num_beams"), ({"max_length": 306}, "300 at most")]:
            with pytest.raises(modcache.InputMismatchError, match=message):
                run.generate(**inputs, **settings)
        ids = {"name": "input_ids", "datatype": "INT64", "shape": [1, 5], "data": inputs["input_ids"].tolist()}
        _, reply = post(server.address, {"inputs": [ids], "parameters": rules}, {}, "/v2/models/llama/infer")
        assert reply["outputs"][0]["data"] == model.generate(**inputs, **rules)[0].tolist()
        assert post(server.address, {}, {"Origin": "null"}, "/v2/models/llama/infer")[0] == 403
        with pytest.raises(modcache.InputMismatchError, match="300 at most"):
            run.generate(**inputs, max_new_tokens=301)
        next(tokens := run.stream(**inputs, max_new_tokens=300, min_new_tokens=300))
        server.process.terminate()
        assert len(list(tokens)) == 299 and server.process.wait(20) == 0
    with pytest.raises(modcache.ServerError, match="does not answer"):
        run.generate(**inputs)


@pytest.mark.slow
def test_a_licence_ends_and_is_renewed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in ("vendor --kind signing", "stranger --kind signing", "ada --kind recipient"):
        main(f"keygen {line}".split())
    modcache.warmup(fast := wrap(model := mlp()), X)
    modcache.pack(fast, "model.enc", KEY, sign="vendor")

    def issue(seconds, sign="vendor"):
        modcache.issue_license(
            "model.enc", KEY, to="ada.pub", expires=timedelta(0, seconds), sign=sign, output="license"
        )

    issue(600)
    with socket.socket(socket.AF_UNIX) as left_by_a_crash:
        left_by_a_crash.bind("socket")
    with served("model.enc", "--key-file", "ada", "--license", "license", listen="unix:socket") as server:
        run = modcache.connect(server.address)
        issue(1)
        torch.testing.assert_close(run(X), model(X))
        time.sleep(1.1)
        for attempt in (lambda: None, lambda: issue(600, "stranger"), lambda: Path("license").write_text("")):
            attempt()
            with pytest.raises(modcache.ExpiredError, match="licence expired"):
                run(X)
        issue(600)
        torch.testing.assert_close(run(X), model(X))
    assert not os.path.exists("socket")


# The interpreter may lie where other users cannot read, so each process makes its imports before it changes user.
AS_USER = """
import ctypes, os, sys, torch_modcache as modcache, torch_modcache.cli, torch_modcache.serving.server, torch
import encodings.idna, encodings.utf_8_sig, resource
modcache.load(sys.argv.pop(1), sys.argv.pop(1))(torch.ones(1, 8))
user = int(sys.argv.pop(1))
os.setgroups([]), os.setgid(user), os.setuid(user)
ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable again, as a process that was started as that user is
"""
CUSTOMER = """
process, address, key = sys.argv[1:]
assert modcache.connect(address)(torch.ones(1, 8)).shape == (1, 4)
def can_open(path):
    try:
        return bool(open(path, "rb"))
    except PermissionError:
        return False
PTRACE_SEIZE = 0x4206
print([can_open(key), can_open(f"/proc/{process}/mem"), can_open(f"/proc/{process}/environ"),
       ctypes.CDLL(None).ptrace(PTRACE_SEIZE, int(process), None, None) == 0])
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two other users")
def test_with_two_real_users():
    server_user, customer = 61001, 61002
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modcache.warmup(fast := wrap(mlp()), X)
        modcache.pack(fast, folder / "model.enc", KEY)
        Path(shutil.copy(KEY, folder / "key")).chmod(0o600)
        for path in (folder, folder / "key"):
            os.chown(path, server_user, server_user)
        folder.chmod(0o755)

        def as_user(user, source):
            return [sys.executable, "-c", AS_USER + source, folder / "model.enc", KEY, str(user)]

        launcher = as_user(server_user, "sys.exit(torch_modcache.cli.main())")
        with served(
            folder / "model.enc", "--key-file", folder / "key", listen=f"unix:{name}/s", launcher=launcher
        ) as server:
            arguments = [str(server.process.pid), server.address, folder / "key"]
            seen = [
                WITH_TORCH.run([*as_user(user, CUSTOMER), *arguments], text=True).stdout
                for user in (customer, server_user)
            ]
            assert (
                Path(f"/proc/{server.process.pid}/limits").read_text().split("Max core file size")[1].split()[0] == "0"
            )
    # Not even the server's own user can look into it.
    assert seen == ["[False, False, False, False]\n", "[True, False, False, False]\n"]


def test_results_in_this_process_lead_to_no_weight(tmp_path):
    def forward(self, x):
        return self.table[0], (self.table * 2)[1], self.table[2].expand(3, 8), x[0]

    modcache.warmup(fast := wrap(model := Forward(forward, table=nn.Parameter(torch.randn(50, 8)))), X)
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    results = modcache.load(tmp_path / "model.enc", KEY)(X)
    torch.testing.assert_close(results, model(X))
    assert (
        all(one.untyped_storage().nbytes() <= one.nbytes for one in results) and results[3].data_ptr() == X.data_ptr()
    )


def is_dumped(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next(
        "dd" not in flags.split() for start, stop, flags in mappings if int(start, 16) <= address < int(stop, 16)
    )


def test_prepared_weights_stay_out_of_core_dumps(tmp_path):
    from torch_modcache.executor.prepared import PreparedPart

    modcache.warmup(fast := wrap(model := mlp()), X)
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    before = list(PreparedPart._shared.values())
    torch.testing.assert_close((run := modcache.load(tmp_path / "model.enc", KEY))(X), model(X))
    prepared = [tensor for one in PreparedPart._shared.values() if one not in before for tensor in one.tensors]
    assert run and prepared and not any(is_dumped(tensor.data_ptr()) for tensor in prepared) and is_dumped(X.data_ptr())
