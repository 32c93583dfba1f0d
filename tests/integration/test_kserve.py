"""The manifest in docs/serving.md, and KServe's own client, which `make test-kserve` installs."""

import http.client
import json
import re
import subprocess
from datetime import timedelta

import pytest
import torch
import yaml
from helpers import TESTS, repack, run_python
from serving import InThisProcess, served
from text_models import KEY, chat_model, embedder, expected_reply, said

import torch_modcache as modcache
from torch_modcache.cli import main

MANIFEST = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (TESTS.parent / "docs/serving.md").read_text(), re.DOTALL)[1])
TOKEN = "a token that is not secret"


@pytest.mark.slow
def test_the_manifests_command_and_probes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["keygen", "signing.key", "--kind", "signing"]) == main(["keygen", "acme.key", "--kind", "recipient"]) == 0
    )
    (tmp_path / "assistant.enc").write_bytes(repack(chat_model().path, KEY, sign="signing.key"))
    terms = {"to": "acme.key.pub", "expires": timedelta(1), "sign": "signing.key", "output": "acme.license"}
    modcache.issue_license("assistant.enc", KEY, **terms)
    (tmp_path / "token").write_text(TOKEN)
    (container,) = MANIFEST["spec"]["predictor"]["containers"]
    words = [re.sub("/(models|secret)/", "", word) for word in (*container["command"][2:], *container["args"])]
    words.remove(f"--listen=0.0.0.0:{container['ports'][0]['containerPort']}")  # the test listens only on loopback
    with served(*words) as server, modcache.connect(server.address, token=TOKEN) as run:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            (connection := http.client.HTTPConnection(server.address)).request(
                "GET", container[probe]["httpGet"]["path"]
            )
            assert connection.getresponse().status == 200
            connection.close()
        assert run.chat(said("hello"), max_new_tokens=5) == expected_reply(
            chat_model(), said("hello"), max_new_tokens=5
        )


CLIENT = """
import asyncio, json, sys, httpx, kserve, numpy
url, token, manifest = sys.argv[1:]

async def main():
    client, bearer = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")), {"Authorization": f"Bearer {token}"}
    probes = [await client.is_server_live(url), await client.is_server_ready(url)]
    probes.append(await client.is_model_ready(url, "model"))

    async def infer(names, is_binary):
        values = {"input_ids": [[2, 30, 31, 3]], "attention_mask": [[1, 1, 1, 1]]}
        inputs = [kserve.InferInput(f"input.{name}", [1, 4], "INT64") for name in names]
        for name, one in zip(names, inputs):
            one.set_data_from_numpy(numpy.array(values[name]), is_binary)
        request = kserve.InferRequest("model", inputs, parameters={"binary_data_output": is_binary})
        result = await client.infer(url, request, "model", dict(bearer))
        return result.get_output_by_name("sentence_embedding").as_numpy().tolist()

    vectors = [await infer(["input_ids", "attention_mask"], is_binary) for is_binary in (False, True)]
    try:
        await infer(["input_ids"], False)
    except httpx.HTTPStatusError as error:
        refusal = str(error)
    known = kserve.V1beta1PredictorSpec.attribute_map.values()
    unknown = [name for name in json.loads(manifest)["spec"]["predictor"] if name not in known]
    print(json.dumps({"probes": probes, "vectors": vectors, "refusal": refusal, "unknown": unknown}))

asyncio.run(main())
"""


@pytest.mark.lengthy
def test_kserves_own_client():
    with InThisProcess(embedder().path, KEY, TOKEN) as server:
        environment = {"PYTHONPATH": str(TESTS.parent / "build/kserve/site-packages")}
        arguments = f"http://{server.address}", TOKEN, json.dumps(MANIFEST)
        done = run_python("-c", CLIENT, *arguments, server=subprocess, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        server.assert_compiled()
    result, ids = json.loads(done.stdout), torch.tensor([[2, 30, 31, 3]])
    expected = embedder().model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})["sentence_embedding"]
    torch.testing.assert_close(torch.tensor(result["vectors"]), expected.expand(2, -1, -1))
    assert result["probes"] == [True] * 3 and "attention_mask: expected" in result["refusal"] and not result["unknown"]
