"""No caller can exhaust the server or hold up the others, and probes tell the truth."""

import json
import os
import socket
import time
from unittest import mock

import numpy
import pytest
import torch
from helpers import Forward, mlp, wrap
from language_models import prompt
from serving import InThisProcess, as_input, eventually, served
from text_models import KEY, chat_model, embedder, said
from torch import nn

import torch_modcache as modcache
from torch_modcache.cli import main
from torch_modcache.generation.stepping import Steps
from torch_modcache.serving import protocol, service

pytestmark = pytest.mark.slow
INFER, STREAM, READY = "/v2/models/model/infer", "/v2/models/model/generate_stream", "/v2/health/ready"
ENDLESS = {"max_new_tokens": 2000, "eos_token_id": None}


def generation(inputs, **settings):
    return {"inputs": [as_input(*pair) for pair in inputs.items()], "parameters": settings}


@pytest.fixture(scope="module")
@torch.no_grad()
def scores(tmp_path_factory):
    """A thousand for each token, of which the first three are not finite."""

    def forward(self, input_ids):
        return {"logits": self.table(input_ids) * 1}

    model = Forward(forward, table=nn.Embedding(10, 1000)).eval()
    model.table.weight[:, :3] = torch.tensor([-torch.inf, torch.inf, torch.nan])
    modcache.warmup(fast := wrap(model, dynamic=True, cache=False), input_ids=torch.tensor([[1, 2, 3]]))
    modcache.pack(fast, path := tmp_path_factory.mktemp("scores") / "model.enc", KEY)
    return path, model


def ones(rows, length, **fields):
    return {"inputs": [as_input("input_ids", torch.ones(rows, length, dtype=torch.long))], **fields}


@pytest.fixture
def slow_tokens():
    logits = Steps.logits
    with mock.patch.object(Steps, "logits", lambda *args: time.sleep(0.02) or logits(*args)):
        yield


def test_by_default_a_prompt_must_fit_the_context_and_sigterm_ends_the_server_when_its_callers_have_left():
    with served(chat_model().path, "--key-file", KEY) as server:
        run = modcache.connect(server.address)
        with pytest.raises(modcache.InputMismatchError, match=r"30000 tokens.* 2048 at most \(--max-prompt-tokens"):
            run.generate(**prompt(1, 30_000, 1))
        next(tokens := run.stream(**prompt(16, 2000), **{**ENDLESS, "max_new_tokens": 4000}))
        tokens.close()
        server.process.terminate()
        assert server.process.wait(10) == 0


def test_whatever_is_past_a_limit_is_refused_before_the_model_runs(scores):
    with InThisProcess(chat_model().path, KEY, prompt_tokens=100, call_tokens=500, cache_bytes=1000 * 512) as server:
        for path, body, cause in [
            (INFER, generation(prompt(6, 100)), "--max-call-tokens"),
            (STREAM, generation(prompt(5, 100), max_new_tokens=101), "--max-cache-size"),
            (STREAM, generation(prompt(1, 5), max_new_tokens=4097), "--max-new-tokens"),
            (STREAM, {"text_input": "\x01" * 101}, "101 tokens"),
            (STREAM, {"text_input": "a" * 10**7}, "10000000 characters"),
            ("/v1/chat/completions", {"messages": said("") * 1000}, "characters"),
            ("/v1/completions", {"prompt": ["a"] * 257}, "--max-batch"),
            ("/v1/completions", {"prompt": [[1] * 100] * 6}, "--max-call-tokens"),
        ]:
            status, reply = server.ask(path, body)
            assert status == 400 and cause in str(reply), reply
        assert server.metric("batch_rows_count") == 0
    with InThisProcess(scores[0], KEY) as server:
        for body, cause in [
            (ones(1, 8193), "--max-prompt-tokens"),
            (ones(5, 8000), "--max-call-tokens"),
            (ones(1, 8000), "ask for binary data"),
            (b"[" + b"[]," * protocol.MOST_VALUES + b"[]]", "binary data"),
            (ones(1, 2, outputs=[{"name": "other"}]), "one of the names logits"),
            (ones(1, 2, outputs=[{"name": "logits", "parameters": {"classification": 2}}]), "classification"),
        ]:
            status, reply = server.ask(INFER, body)
            assert status == 400 and cause in reply["error"], reply
        assert server.metric("batch_rows_count") == 0
    with InThisProcess(embedder().path, KEY, answer_bytes=1000) as server:
        assert "--max-answer-size" in str(server.ask("/v1/embeddings", {"input": ["a"] * 4}))
        assert "characters" in str(server.ask("/v1/embeddings", {"input": "a" * 10**6}))  # one token
        assert server.ask("/v1/embeddings", {"input": "fox " * 10**6})[1]["usage"]["prompt_tokens"] == 40


@pytest.mark.parametrize("option", ["--max-batch=0", "--max-answer-size=much", "--client-timeout=nan"])
def test_a_bad_limit(tmp_path, capsys, option):
    with mock.patch("torch_modcache.cli.serving.seal"):
        assert main(["serve", str(tmp_path / "absent"), option]) == 1
    assert f"{option.partition('=')[0]} takes" in capsys.readouterr().err


def test_a_large_answer_is_valid_json_with_numbers_that_are_not_finite(scores):
    with InThisProcess(scores[0], KEY) as server:
        status, reply = server.ask(INFER, ones(2, 100))
        server.assert_compiled()
    assert status == 200 and reply["outputs"][0]["data"][:3] == ["-Infinity", "Infinity", "NaN"]
    expected = scores[1](input_ids=torch.ones(2, 100, dtype=torch.long))["logits"].flatten()
    numpy.testing.assert_array_equal(numpy.array(reply["outputs"][0]["data"], numpy.float32), expected)
    sent_back = protocol.decode(json.dumps(reply).encode(), None, "outputs").tensors["logits"]
    numpy.testing.assert_array_equal(sent_back.flatten(), expected)


def test_a_caller_who_leaves_is_forgotten_in_the_middle_of_a_prompt(slow_tokens):
    with InThisProcess(chat_model().path, KEY) as server:
        connection = server.send(INFER, generation(prompt(16, 2000), **ENDLESS))
        eventually(lambda: server.metric("batch_rows_count"))
        assert server.ask("/v1/completions", {"prompt": "the fox", "max_tokens": 2})[0] == 200
        connection.close()
        eventually(lambda: not any(queue.is_busy for queue in server.service._queues.values()))
        assert server.metric("batch_rows_count") < 16 * 8 / 2 and server.metric("requests_total", status="499") == 1


@pytest.mark.parametrize("streams", [True, False])
def test_a_caller_who_never_reads_loses_the_slot(scores, tmp_path, streams):
    path, route, body = (chat_model().path, STREAM, generation(prompt(32, 4), **ENDLESS))
    path, route, body = (path, route, body) if streams else (scores[0], INFER, ones(2, 1000))
    limits = {"requests": 1, "client_seconds": 0.2}
    with (
        InThisProcess(path, KEY, listen=f"unix:{tmp_path}/s", **limits) as server,
        socket.socket(socket.AF_UNIX) as idle,
    ):
        idle.connect(f"{tmp_path}/s")
        text = json.dumps(body)
        idle.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        eventually(lambda: server.metric("requests_total", status="499"))
        assert server.metric("requests_in_flight") == 0 and server.metric("generated_tokens_total") < 32 * 2000


def test_a_server_that_drains_leaves_the_next_ones_socket_alone(tmp_path, slow_tokens):
    address = f"unix:{tmp_path}/s"
    with InThisProcess(chat_model().path, KEY, listen=address) as old:
        next(tokens := modcache.connect(address).stream(**prompt(1, 4), **ENDLESS))
        old.begin_to_stop()
        eventually(lambda: not os.path.exists(f"{tmp_path}/s"))
        new = InThisProcess(embedder().path, KEY, listen=address)
        assert len(next(tokens)) == 1
        tokens.close()
    with new:
        assert len(modcache.connect(address).encode("the fox")) == 16


def test_readiness_needs_no_token_and_fails_with_no_device_or_a_stalled_model(tmp_path, monkeypatch, npu):
    modcache.warmup(fast := wrap(mlp(), devices=[npu.name]), torch.ones(1, 8))
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    probes = (READY, "/v2/models/model/ready", "/v2/models/model/versions/1/ready")
    with InThisProcess(tmp_path / "model.enc", KEY, token="a token that is not secret") as server:
        assert [server.ask(path)[0] for path in (*probes, "/v2/models/model")] == [200, 200, 200, 401]
        modcache.disable(npu.name)
        assert [server.ask(path)[0] for path in (*probes, "/v2/health/live")] == [503, 503, 503, 200]
        assert server.metric("ready") == 0
        modcache.enable(npu.name)
        assert server.ask(READY)[0] == 200
        monkeypatch.setattr(service, "SECONDS_OF_A_STALL", 0)
        with server.held_up():
            assert [server.ask(path)[0] for path in (READY, "/v2/health/live")] == [503, 200]
        eventually(lambda: server.ask(READY)[0] == 200)


def test_generate_and_generate_stream_take_text_input():
    with InThisProcess(chat_model().path, KEY) as server:
        expected = server.ask("/v1/completions", {"prompt": "the fox", "max_tokens": 9})[1]["choices"][0]["text"]
        body = {"id": "7", "text_input": "the fox", "parameters": {"max_tokens": 9, "stream": False}}
        reply = {"model_name": "model", "model_version": "1", "id": "7", "text_output": expected}
        assert server.ask("/v2/models/model/generate", body) == (200, reply)
        lines = server.send(STREAM, {"text_input": "the fox", "max_new_tokens": 9}).getresponse().read().split(b"data:")
        assert "".join(json.loads(line)["text_output"] for line in lines[1:]) == expected and len(lines) > 3
        for bad, cause in (({}, "text_input"), ({"text_input": "a", "parameters": {"best_of": 2}}, "best_of")):
            status, refusal = server.ask("/v2/models/model/generate", bad)
            assert status == 400 and cause in refusal["error"]


def test_a_timeout_is_for_the_whole_answer_and_for_each_piece_of_a_stream(slow_tokens):
    with InThisProcess(chat_model().path, KEY) as server, modcache.connect(server.address, timeout=0.5) as run:
        for call in (lambda: run.generate(**prompt(1, 4), **ENDLESS), lambda: run.chat(said("hello"), **ENDLESS)):
            with pytest.raises(modcache.ServerError, match=r"timeout of 0\.5 s"):
                call()
        eventually(lambda: server.metric("requests_total", status="499") == 2)
        assert server.metric("generated_tokens_total") < 100
        assert len(list(run.stream(**prompt(1, 4), **{**ENDLESS, "max_new_tokens": 30}))) == 30


def test_an_embedder_refuses_to_continue_text_or_tokens():
    with InThisProcess(embedder().path, KEY) as server:
        for given in ("the fox", [5, 6]):
            status, refusal = server.ask("/v1/completions", {"prompt": given})
            assert status == 400 and "not packed as a generator" in refusal["error"]["message"]
