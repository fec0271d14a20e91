import pytest
from targets import BACKENDS, REGIMES, TARGETS


@pytest.fixture(params=TARGETS, ids=str)
def on(request):
    """Runs the test on each target; `on(tensor)` moves a tensor there."""
    with request.param.active() as target:
        yield target


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Like `on`, for slow tests of what does not depend on the instruction set."""
    with request.param.active() as target:
        yield target


@pytest.fixture(params=[x for x in BACKENDS if x.backend in ("triton", "cuda")], ids=str)
def gpu(request):
    """Like `on`, for the GPU back ends alone."""
    with request.param.active() as target:
        yield target


@pytest.fixture(params=REGIMES)
def count(request, on):
    """A number of particles in each size regime of the target."""
    return on.count(request.param)
