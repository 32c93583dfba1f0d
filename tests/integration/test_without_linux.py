"""`wrap` and the cache use nothing that only Linux has, so that macOS can follow."""

import pytest
from helpers import WITH_COMPILERS, WITH_TORCH, run_script

AS_ON_MACOS = """
import mmap

def without_proc(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])

sys.platform = "darwin"
sys.addaudithook(without_proc)
for name in "O_TMPFILE eventfd memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate fdatasync".split():
    delattr(os, name)
del os.sched_getaffinity, os.sched_setaffinity, os.waitid, mmap.MADV_DONTDUMP, mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE
model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), torch.randn(3, 8)
modcache.warmup(fast := modcache.wrap(model, strict=True), x)
finish(fast, model, x)
"""


@pytest.mark.slow
def test_a_cold_start_and_a_warm_one(tmp_path):
    for server, traces in ((WITH_COMPILERS, 1), (WITH_TORCH, 0)):
        report = run_script(tmp_path / "start.py", AS_ON_MACOS, server=server)
        assert (report["traces"], report["compiles"], report["compiled_calls"]) == (traces, traces, 2)
