"""Peers are timed in turns or in other processes, so each benchmark hands its samples to pytest-benchmark."""

import os
import statistics

import chart
import pytest
import torch
from figures import CLOCK, FIGURES, device
from tabulate import tabulate


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the models run, such as cuda")


def pytest_configure(config):
    os.environ["BENCH_DEVICE"] = config.getoption("--device")


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Empty caches for us and for torch.compile, whose precompiled headers go to the temporary folder."""
    folder = tmp_path_factory.mktemp("caches")
    os.environ.update(TORCH_MODCACHE_DIR=str(folder / "modcache"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    with torch.no_grad():
        yield folder


@pytest.fixture
def record(benchmark):
    def feed(group, samples):
        remaining = iter(samples)
        benchmark.group = group
        benchmark.pedantic(lambda: CLOCK.advance(next(remaining)), rounds=len(samples))
        return statistics.median(samples)

    return feed


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=CLOCK.read))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"figures: torch {torch.__version__}, {torch.get_num_threads()} threads")
    if chart.can_draw(FIGURES) and device() == "cpu":
        chart.draw(FIGURES)
    for title, rows in FIGURES.items():
        table = [{"": name, **row} for name, row in rows.items()]
        ratios = [column for column in table[0] if column.startswith("vs ")]
        if ratios and len(table) > 1:
            means = {name: statistics.geometric_mean(row[name] for row in table if name in row) for name in ratios}
            table.append({"": "geometric mean", **means})
        terminalreporter.write_line(f"\n{title}\n\n{tabulate(table, 'keys', 'github', floatfmt='.2f')}")
