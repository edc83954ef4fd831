"""Threads, worker processes, and long runs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import pe_kernels as pe
from tests.support import oracle, processes
from tests.support.oracle import Part, Recipe, assert_rounded


def check_one(n):
    """Large enough to use torch's threads, with an encoding and a shape of its own."""
    recipe = Recipe("rotary", 256, (Part(256, "half", {"base": 100.0 + n % 7}),))
    generator = torch.Generator().manual_seed(n)
    weight = torch.randn(9, 256, generator=generator, requires_grad=True)
    ids = torch.randint(9, (2, 150 + n % 5), generator=generator)
    for each in range(8):  # so that encodings leave the cache while they are in use
        pe.Sinusoidal(2, base=2.0 + 8 * n + each)(weight[:, :2].detach())
    y = pe.embed(ids, weight, recipe.build(), offset=n)
    exact = weight.double()
    expected, size = recipe.apply(exact[ids], *oracle.counting(ids.shape[1], n))
    assert_rounded(y, expected, size)
    grads = [torch.autograd.grad(each.sum(), weight)[0] for each in (y, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-4)
    return pe.backend_for(y)


def test_python_threads():
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(check_one, range(120))) == {"cpp"}


class Checks(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, n):
        return check_one(n)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers(method):
    check_one(0)  # the parent's thread pool now exists
    loader = DataLoader(Checks(), None, num_workers=2, multiprocessing_context=method, timeout=120)
    assert list(loader) == ["cpp"] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("calls", [10**5, pytest.param(10**6, marks=pytest.mark.slow)])
def test_many_calls_and_ten_thousand_encodings_leak_nothing(calls):
    result = processes.script(
        f"""
        import contextlib, torch, pe_kernels as pe
        from benchmarks.measure import resident_bytes

        x, ids, weight = torch.ones(1, 64), torch.tensor([1]), torch.ones(2, 64, requires_grad=True)
        rope = pe.Rotary(64, layout="half")

        def calls(start, stop):
            for n in range(start, stop):
                rope(x, x, offset=n)
                if n % 50 == 0:
                    pe.embed(ids, weight, rope).sum().backward()
                    rope(x.expand(1, 1, 1, 1, 64), offset=n, seq_dim=1)  # by the Python op
                    with contextlib.suppress(ValueError):
                        rope(x, x, positions=weight, out=(x, x))

        def encodings(start, stop):
            for n in range(start, stop):
                pe.Sinusoidal(64, base=2.0 + n)(x)

        for work, warm, count in ((calls, 10_000, {calls}), (encodings, 2048, 10**4)):
            work(0, warm)
            before = resident_bytes()
            work(warm, warm + count)
            print(resident_bytes() - before)
        """
    )
    assert all(int(growth) < 1 << 20 for growth in result.stdout.split()), result.stdout


def test_a_fork_while_another_thread_builds_an_encoding():
    processes.script(
        """
        import multiprocessing, threading, pe_kernels as pe
        from pe_kernels.core import angles

        inside, release, inv_freq = threading.Event(), threading.Event(), angles.inv_freq

        def held(*values):
            inside.set()
            release.wait()
            return inv_freq(*values)

        angles.inv_freq = held
        threading.Thread(target=pe.Sinusoidal, args=(8,)).start()
        inside.wait()
        angles.inv_freq = inv_freq
        child = multiprocessing.get_context("fork").Process(target=pe.Sinusoidal, args=(6,))
        child.start()
        child.join(20)
        code = child.exitcode
        child.kill()
        release.set()
        assert code == 0
        """
    )
