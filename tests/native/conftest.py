import arm
import pytest
from programs import Variant

from torch_modcache.checking.threads import on_threads
from torch_modcache.native.library import library


def pytest_generate_tests(metafunc):
    wants_arm = metafunc.config.getoption("--arm")
    if "variant" in metafunc.fixturenames:
        metafunc.parametrize("variant", list(arm.PROCESSORS) if wants_arm else library().variants, indirect=True)
    if "arm_variant" in metafunc.fixturenames:
        metafunc.parametrize("arm_variant", list(arm.PROCESSORS) if wants_arm else arm.QUICK_VARIANTS)


@pytest.fixture
def on_arm(request):
    """Makes a context in which programs run on that variant."""
    built = tuple(arm.PROCESSORS) if request.config.getoption("--arm") else arm.QUICK_VARIANTS
    return lambda variant: arm.running_on(variant, built)


@pytest.fixture
def variant(request, on_arm):
    """Each set of instructions that is built and that this processor can run, or with --arm each of Arm's."""
    if request.param in arm.PROCESSORS:
        with on_arm(request.param):
            yield Variant(request.param)
        return
    usual = library().variant
    library().use_variant(request.param)
    yield Variant(request.param)
    library().use_variant(usual)


@pytest.fixture(params=[1, 2, 7], ids=["one thread", "two threads", "seven threads"])
def threads(request):
    with on_threads(request.param):
        yield
