import pytest

from tests.support import backends, mock_cuda


@pytest.fixture(autouse=True)
def _through_tritons_launcher(monkeypatch):
    monkeypatch.setenv(mock_cuda.COMPILES_TRITON, "1")


@pytest.fixture(params=["cuda", "triton"])
def device(request):
    with backends.activate(request.param) as device:
        yield device
