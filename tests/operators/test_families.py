"""Operators are told apart by their exact names, so one that only sounds like another is not taken for it."""

from types import SimpleNamespace

import pytest
import torch

from torch_modcache.backends.inductor.tuning import may_accumulate
from torch_modcache.checking.samples import Sampler
from torch_modcache.checking.tolerance import HALF_PRECISION, tolerance_of
from torch_modcache.operators import families
from torch_modcache.passes.arithmetic import factors_of, is_product
from torch_modcache.passes.channels import prefers_channels_last
from torch_modcache.plan.graph import Graph, Node, TensorSpec

aten = torch.ops.aten
OF_ARGUMENTS = ("POSITIONS", "RUNNING_STATISTICS")
OF_OPERATORS = [name for name in vars(families) if name.isupper() and name not in OF_ARGUMENTS]
FIRST, SECOND = {"value": 0}, {"value": 1}


@torch.library.custom_op("families::empty_batch_norm_attention", mutates_args=())
def sounds_familiar(x: torch.Tensor) -> torch.Tensor:
    return x + 1


SOUNDS_FAMILIAR = torch.ops.families.empty_batch_norm_attention.default


def graph_of(*nodes, dtype="float32"):
    spec = TensorSpec(dtype, "cpu", [4], [1])
    return Graph([], [spec, spec], list(nodes), [len(nodes) + 1], [spec])


@pytest.mark.parametrize("family", OF_OPERATORS)
def test_each_name_is_one_of_torchs(family):
    assert [name for name in getattr(families, family) if not hasattr(aten, name)] == []


def test_another_librarys_operator_is_in_no_family():
    assert families.aten_name(aten.add.Tensor) == families.aten_name("aten.add.Tensor") == "add"
    assert families.aten_name(SOUNDS_FAMILIAR) == families.aten_name("getitem") == ""
    assert not graph_of(Node(str(SOUNDS_FAMILIAR), [FIRST], {})).has_any_of(families.BATCH_NORMS)
    assert not is_product(SOUNDS_FAMILIAR)
    assert factors_of(SOUNDS_FAMILIAR, [torch.ones(3)], torch.ones(3)) == [3]


@pytest.mark.parametrize(
    ("operator", "accumulates"),
    [
        ("aten.scatter_add.default", True),
        ("aten.scatter.reduce", True),
        ("aten._index_put_impl.default", True),
        ("aten.embedding_dense_backward.default", True),
        ("aten.scatter.src", False),
        ("aten.slice_scatter.default", False),
        ("mine.index_add_one.default", False),
    ],
)
def test_operators_that_add_into_one_place(operator, accumulates):
    assert may_accumulate(operator) == accumulates


@pytest.mark.parametrize(
    ("node", "takes_indices"),
    [
        (Node("aten.index_select.default", [FIRST, 0, SECOND], {}), True),
        (Node("aten.index.Tensor", [FIRST, [None, SECOND]], {}), True),
        (Node("aten.lu_unpack.default", [FIRST, SECOND], {}), True),
        (Node("aten.select.int", [FIRST, 0, 1], {}), False),
        (Node("aten.repeat.default", [FIRST, [2]], {}), False),
    ],
)
def test_samples_have_narrow_integers_only_for_a_tensor_of_indices(node, takes_indices):
    assert (Sampler(graph_of(node, dtype="int64"), [], {}).integer_ranges[0] == range(2)) == takes_indices


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 1e-7), ("float32", 1e-4), ("float8_e5m2", HALF_PRECISION)])
def test_tolerance_follows_the_dtype(dtype, tolerance):
    assert tolerance_of([graph_of(Node("aten.clone.default", [FIRST], {}), dtype=dtype)]) == tolerance


def test_only_torchs_recurrent_kernels_loosen_the_tolerance(monkeypatch):
    monkeypatch.setattr(type(torch.backends.mkldnn), "rnn", SimpleNamespace(fp32_precision="bf16"))
    assert tolerance_of([graph_of(Node("aten.mkldnn_rnn_layer.default", [], {}))]) == HALF_PRECISION
    assert tolerance_of([graph_of(Node("mine.congruent.default", [], {}))]) == 1e-4


def test_only_an_operator_that_takes_strides_fixes_the_layout():
    convolution = Node("aten.convolution.default", [], {})
    assert not prefers_channels_last(graph_of(convolution, Node("aten.as_strided.default", [], {})))
    assert prefers_channels_last(graph_of(convolution, Node("mine.strided_pool.default", [], {})))
