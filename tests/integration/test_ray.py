"""The code of docs/ray.md on a real cluster. `make test-ray` installs Ray and runs these."""

import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import ray_cluster
import torch
from helpers import wrap

import torch_modcache as modcache
from torch_modcache.encryption import container

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(not ray_cluster.PACKAGES.exists(), reason="needs Ray, which `make test-ray` installs"),
]

ROWS = 1032
LICENSED = {"path": "model.enc", "key": "acme.key", "license": "acme.license", "trusted": "signing.key.pub"}


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        cluster = ray_cluster.Cluster(Path(folder))
        try:
            yield cluster
            assert cluster.run("attempts_to_leave") == 0
        finally:
            cluster.close()


class Shipment:
    """The files that the page expects. Each test has other keys and weights, so that one's leak is not another's."""

    def __init__(self, folder):
        self.folder = folder
        exec(ray_cluster.block_with("class Model"), page := {"__name__": __name__})
        torch.seed()
        self.model = page["Model"]().eval()
        # All alike, so that they are recognised in whatever order a kernel keeps them.
        self.model.scores.weight.fill_(torch.rand(()).item() / 10 + 0.01)

        keys = {"weights": modcache.generate_key(), "acme": modcache.PrivateKey.generate()}
        for name, key in keys.items():
            key.save(folder / f"{name}.key")
        self._customer, self._vendor, self._signer = (
            keys["acme"],
            modcache.generate_key(),
            modcache.SigningKey.generate(),
        )
        self._signer.public_key().save(folder / "signing.key.pub")
        modcache.save_encrypted(self.model, folder / "weights.enc", keys["weights"])
        fast = wrap(self.model, dynamic=True)
        for rows in (2, 1):
            modcache.warmup(fast, torch.randn(rows, 16))
        modcache.pack(fast, folder / "model.enc", self._vendor)
        self.license()

        self.secrets = {name: tensor.numpy().tobytes()[:32] for name, tensor in self.model.state_dict().items()}
        for name, key in keys.items():
            self.secrets |= {f"{name}.key": key.raw, f"text of {name}.key": key.raw.hex().encode()}
        for name, key in (("weights.enc", keys["weights"]), ("model.enc", self._vendor)):
            with container.opening(folder / name, key) as opened:
                self.secrets[f"inner key of {name}"] = opened.file_key

    def license(self, customer=None, seconds=3600):
        customer = customer or self._customer
        terms = {"to": customer.public_key(), "expires": timedelta(seconds=seconds), "sign": self._signer}
        modcache.issue_license(self.folder / "model.enc", self._vendor, output=self.folder / "acme.license", **terms)

    def found_in(self, cluster, **others):
        """The places that hold any of the secrets or of `others`, and which they hold."""
        found = cluster.run("search", needles={name: data.hex() for name, data in (self.secrets | others).items()})
        return {place: set(names) for place, names in found.items() if names}


@pytest.fixture
def shipment(tmp_path):
    return Shipment(tmp_path)


def all_of(found):
    return set().union(*found.values())


def ran_compiled(state):
    return state["compiled_calls"] and not state["eager_calls"] and state["share"] == 1


def test_ray_data_loses_no_row_with_a_worker_and_its_replacement_starts_warm(cluster, shipment, tmp_path):
    # The workers' cache starts empty: the page's folder is not the one in which the shipment was made.
    (tmp_path / "cache").rename(tmp_path / "cache of the vendor")
    features = torch.randn(ROWS, 16)
    job = cluster.run("score", files=str(tmp_path), features=features.tolist(), fatal_id=ROWS // 3)

    assert sorted(job["ids"]) == list(range(ROWS))
    torch.testing.assert_close(torch.tensor(job["scores"]), shipment.model(features)[job["ids"]])
    assert all(ran_compiled(state) and state["threads"] == 1 for state in job["states"])
    assert {1, 64} <= {state["rows"] for state in job["states"]}
    assert any(state["work"] for state in job["states"])
    restarted = [state for state in job["states"] if state["is_restarted"]]
    assert restarted and all(state["process"] != job["victim"] for state in restarted)
    assert {(state["work"], state["code"], state["has_compilers"]) for state in restarted} == {
        (0, "native disk", False)
    }

    found = shipment.found_in(cluster, row=features[-1].numpy().tobytes(), path=bytes(tmp_path / "weights.key"))
    assert all_of(found) == {"row", "path"} and "row" in found["object store"], found


def test_ray_serve_replaces_a_licensed_replica_with_a_warm_one(cluster, shipment, tmp_path):
    features = torch.randn(5, 16)
    try:
        cluster.run("deploy", files=str(tmp_path))
        before = cluster.run("answers_of_replicas", features=features.tolist())
        lost = cluster.run("post", features=features.tolist(), query="?die")
        after = cluster.run("answers_of_replicas", features=features.tolist(), known=[one["process"] for one in before])
        single = cluster.run("post", features=features[:1].tolist())
        found = shipment.found_in(cluster, path=bytes(tmp_path / "acme.key"))
    finally:
        cluster.run("stop_serving")

    assert lost == {"status": 500}
    for answer, rows in [*((one, features) for one in before + after), (single, features[:1])]:
        torch.testing.assert_close(torch.tensor(answer["scores"]), shipment.model(rows))
        assert ran_compiled(answer), answer
        assert (answer["work"], answer["code"], answer["has_compilers"]) == (0, "native packed", False)
    assert all_of(found) == {"path"}, found


@pytest.mark.parametrize("fault", ["WrongKeyError", "ExpiredError"])
def test_a_worker_with_a_bad_licence_says_so_and_gives_no_key_away(cluster, shipment, tmp_path, fault):
    if fault == "WrongKeyError":
        shipment.license(modcache.PrivateKey.generate())
    else:
        shipment.license(seconds=1)
        time.sleep(2)
    error = cluster.run("open_in_a_worker", **{name: str(tmp_path / file) for name, file in LICENSED.items()})
    assert fault in error
    assert [name for name, secret in shipment.secrets.items() if secret in error.encode()] == []
    assert shipment.found_in(cluster) == {}


@pytest.mark.parametrize("backend", ["auto", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_miss_in_a_worker_is_traced_and_compiled_in_the_background(cluster, cache, backend):
    state = cluster.run("miss_in_a_worker", cache=str(cache), backend=backend)
    assert state["forks"] and state["compiled_calls"] and state["share"] == 1, state
    assert state["code"] == f"{'native' if backend == 'auto' else backend} compiled"
    assert state["events"] == ["eager", "miss"] and state["threads"] == 2
    # The compiler process would inherit that, and take every failed command for a success.
    assert not state["ignores_children"]


def test_secrets_that_are_sent_by_mistake_are_refused(cluster, shipment, tmp_path):
    outcomes = cluster.run("send_by_mistake", files=str(tmp_path))
    assert all(one.startswith("refused") and "pickl" in one for both in outcomes.values() for one in both), outcomes
    assert shipment.found_in(cluster) == {}


def test_the_search_finds_what_is_in_the_store_the_spilled_objects_and_the_logs(cluster, shipment, tmp_path):
    cluster.run("leak", files=str(tmp_path))
    found = shipment.found_in(cluster)
    assert found["object store"] == found["spilled objects"] == set(shipment.model.state_dict())
    assert set(shipment.model.state_dict()) <= found["control store"]
    assert "text of acme.key" in found["session folder"] & found["output"]  # which a worker has printed
    assert "text of weights.key" in found["raylet"]  # from `env_vars`
