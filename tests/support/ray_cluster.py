"""Starts `ray_driver.py`, and with it a Ray cluster, where nothing but loopback can be reached."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build/ray/site-packages"  # `make test-ray` fills it

# The switches below are from this release's source. Read another release's start-up code before you allow it.
RELEASE = "2.61."
WITHOUT_PROBES = {
    # The reports to Ray's makers, and Ray Data's queries to Prometheus.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # A cluster that `ray.init` did not start would still report that its reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # On Linux too, this makes the node's address loopback. Otherwise Ray finds it by connecting to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # For the S3 client inside pyarrow.
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Ray asks Google's metadata server about any TPU that it finds.
WITHOUT_ACCELERATORS = {"num_gpus": 0, "resources": {"TPU": 0}}
# Unless the home folder has this file, Ray asks three clouds' metadata servers where it is, even with reports off.
CLUSTER_CONFIG = "ray_bootstrap_config.yaml"

# With process ids of its own too, so that no process of the cluster outlives the driver.
IN_NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def blocks_of_the_page():
    text = (ROOT / "docs/ray.md").read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)


def block_with(words):
    (block,) = (block for block in blocks_of_the_page() if words in block)
    return block


class Cluster:
    def __init__(self, folder):
        """The folder's path must be short, since Ray puts sockets in it."""
        (home := folder / "home").mkdir()
        (home / CLUSTER_CONFIG).write_text("provider: {type: local}\n")
        self.output = folder / "driver.log"
        # Nothing else is inherited, so no setting of the user's can lead to another cluster or collector.
        environment = {
            **WITHOUT_PROBES,
            "HOME": str(home),
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "PYTHONPATH": f"{ROOT}:{PACKAGES}",
            "PYTHONUNBUFFERED": "1",  # the output is searched while the driver runs
        }
        reading, writing = os.pipe()
        driver = [sys.executable, Path(__file__).with_name("ray_driver.py"), folder, str(writing)]
        with open(self.output, "w") as output, open(writing, "w"):
            self._process = subprocess.Popen(
                [*IN_NAMESPACES, *WITH_LOOPBACK, *driver],
                env=environment,
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                text=True,
            )
        self._answers = open(reading)  # noqa: SIM115

    def run(self, scenario, **arguments):
        """Calls a function of the driver."""
        print(json.dumps([scenario, arguments]), file=self._process.stdin, flush=True)
        answer = json.loads(self._answers.readline() or "{}")
        assert "result" in answer, self.output.read_text()[-6000:]
        return answer["result"]

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._answers.close()
