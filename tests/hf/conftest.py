import pytest

from pe_kernels.hf.fusion import cache, norm_check, origin, runtime


def forget():
    for entries in (norm_check._recent, runtime._recent, *(x._entries for x in cache._caches)):
        entries.clear()


@pytest.fixture
def first_call():
    """No verdict is remembered, so the test's own calls run the checks."""
    forget()


@pytest.fixture
def as_a_library(monkeypatch):
    """Counts the tests' own code as a library's, so that the checks and the rewriter meet it."""
    monkeypatch.setattr(origin, "_LIBRARIES", (*origin._LIBRARIES, "tests"))
    yield
    forget()
