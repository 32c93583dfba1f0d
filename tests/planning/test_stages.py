"""The stages of a miss, walked by hand."""

import dataclasses

import pytest
import torch
from helpers import mlp

from torch_modcache.errors import CaptureError
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.guards.call import Call
from torch_modcache.guards.observation import observe
from torch_modcache.options import Options
from torch_modcache.planning.stages import Bound, Observed, Traced, Verified
from torch_modcache.session.session import Session

X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def session():
    return Session(Options(backend="eager"))


@pytest.fixture
def observed(session):
    model, call = mlp(), Call((X,), {}, training=False, in_generate=False)
    return Observed.of(model, "", call, observe(model, call), session.options)


def stages_from(observed, session):
    traced = observed.trace([], sizes_may_vary=True)
    verified = traced.verify(session.router_for)
    return observed, traced, verified, verified.bind(session)


def test_each_stage_makes_the_next_and_the_last_gives_the_models_result(observed, session):
    stages = stages_from(observed, session)
    assert list(map(type, stages)) == [Observed, Traced, Verified, Bound]
    binding = stages[-1].binding
    sized = SizedPlan(binding.router, {})
    (result,) = sized.finish(sized.compute(None, [X], binding.state).values)
    torch.testing.assert_close(result, observed.model(X))


def test_each_stage_prints_itself_without_the_values_of_tensors(observed, session):
    stages = stages_from(observed, session)
    assert list(map(repr, stages)) == [
        "Observed(Sequential on [[3, 8]])",
        "Traced(1 subgraph with fixed sizes, of Observed(Sequential on [[3, 8]]))",
        "Verified(Traced(1 subgraph with fixed sizes, of Observed(Sequential on [[3, 8]])))",
        f"Bound(plan {stages[1].plan.digest[:8]}, with 4 weights)",
    ]


def test_a_trace_prints_its_dynamic_sizes(observed):
    traced = observed.trace([[((5, 8), (8, 1))]], sizes_may_vary=True)
    (name,) = traced.plan.examples
    assert f"dynamic sizes {{{name!r}: 3}}" in repr(traced)


def test_no_stage_can_be_changed(observed, session):
    for stage in stages_from(observed, session):
        for field in dataclasses.fields(stage):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(stage, field.name, None)


def test_only_binding_keeps_a_plan_and_the_earlier_stages_stay_as_they_were(observed, session):
    traced = observed.trace([], sizes_may_vary=True)
    verified = traced.verify(session.router_for)
    assert not list(session.plans.matching(observed.parts))
    verified.bind(session)
    (record,) = session.plans.matching(observed.parts)
    assert record.is_verified and not traced.record.is_verified


def test_a_trace_of_something_else_is_not_verified(observed, session):
    traced = observed.trace([], sizes_may_vary=True)
    other = mlp()  # with weights of its own
    of_other = Observed.of(other, "", observed.call, observe(other, observed.call), session.options)
    with pytest.raises(CaptureError, match="another result than eager"):
        dataclasses.replace(traced, observed=of_other).verify(session.router_for)
