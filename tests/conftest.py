import gc
import importlib
import os

import pytest
import torch

from pe_kernels.core import libraries
from tests.support import backends

# Or Inductor would compile and load a probe of each instruction set, in each process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
if backends.MOCK:  # where Inductor's own kernels would do nothing
    importlib.import_module("torch._inductor.config").fallback_by_default = True


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--only-slow", action="store_true", help="run those and no others")


def is_slow_on_its_backend(item):
    marker = item.get_closest_marker("slow_on")
    if marker is None or (backends.GPU and not backends.MOCK):
        return False
    given = item.callspec.params
    return (given.get("device") or given["any_device"]).partition("-")[0] in marker.args


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(is_slow_on_its_backend, items):
        item.add_marker(pytest.mark.slow)
    only_slow = config.getoption("--only-slow")
    if only_slow:
        items[:] = [item for item in items if item.get_closest_marker("slow")]
    for item in items:
        # One worker runs those that fill the memory, and those that share one launch of ranks.
        if "past_2_to_the_31" in item.name or item.name.startswith("test_ranks["):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        if item.get_closest_marker("slow") and not (only_slow or config.getoption("--slow")):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))
        if item.get_closest_marker("gpu") and not backends.GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or the mock: make test-mock"))
        if (marker := item.get_closest_marker("not_on_the_mock")) and backends.MOCK:
            item.add_marker(pytest.mark.skip(reason=f"on the mock, {marker.args[0]}"))


@pytest.fixture(autouse=True, scope="session")
def _frozen_imports():
    """Keeps the garbage collector from walking the imported libraries again and again."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=backends.parameters(backends.MAIN))
def device(request):
    """Runs a test once on each backend, and gives the device for its tensors."""
    with backends.activate(request.param) as device:
        yield device


@pytest.fixture(params=backends.parameters(backends.MAIN + backends.VARIANTS))
def any_device(request):
    """As `device`, and again for each instruction set and each order of simulated threads."""
    with backends.activate(request.param) as device:
        yield device


@pytest.fixture
def many_rows_per_thread(monkeypatch):
    """Gives small calls the tiling of large ones, which a simulation could not finish."""
    if backends.current() == "triton":
        monkeypatch.setattr("pe_kernels.ops.common.triton.blocks.BUSY_PROGRAMS", 1)
    if backends.current() != "cuda":
        yield
        return
    with backends.tuned(backends.cuda_library(), "pe_busy_threads", 1):
        yield


@pytest.fixture
def few_partial_sums():
    """Of the gradient of a weight or of frequencies, so that each takes many rounds."""
    with backends.tuned(libraries.cpu.functions, "pe_min_rows_in_sum", 24):
        yield
