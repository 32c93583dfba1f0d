import pytest
from programs import Variant

from torch_modcache.checking.threads import on_threads
from torch_modcache.native.library import library


@pytest.fixture(params=library().variants)
def variant(request):
    """Each set of instructions that is built and that this processor can run."""
    usual = library().variant
    library().use_variant(request.param)
    yield Variant(request.param)
    library().use_variant(usual)


@pytest.fixture(params=[1, 2, 7], ids=["one thread", "two threads", "seven threads"])
def threads(request):
    with on_threads(request.param):
        yield
