"""Imports the package once for each private name of torch, with that name gone, and uses it.

Torch's own code may need the name, so it is hidden only during the import. Each try is a fork.
"""

import functools
import multiprocessing
import sys

import torch
from torch import func
from torch.autograd import forward_ad

from tests.support.watching import Watcher


def turned(x):
    angles = torch.arange(3.0, 3 + x.shape[-2])[:, None]
    u, v = x.chunk(2, -1)
    return torch.cat((u * angles.cos() - v * angles.sin(), v * angles.cos() + u * angles.sin()), -1)


def in_every_way(f):
    x, ids = torch.linspace(-1, 1, 24).view(3, 4, 2), torch.tensor([2, 0, 2])
    leaf = x.clone().requires_grad_()
    y = f(leaf)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent
    return [
        f(x),
        f(x._neg_view()),
        f(x.double().transpose(0, 1)),
        tangent,
        torch.autograd.grad(y, leaf, x, retain_graph=True),
        torch.autograd.grad(y, leaf, x[ids, None].expand(3, 3, 4, 2), is_grads_batched=True),
        func.vmap(func.grad(lambda x: f(x).pow(3).sum()))(x),
    ]


def use():
    import pe_kernels as pe

    rope = functools.partial(pe.Rotary(2, layout="half"), offset=3)
    torch.testing.assert_close(in_every_way(rope), in_every_way(turned))
    weight, ids = torch.ones(3, 2, requires_grad=True), torch.tensor([2, 0, 2])
    with Watcher() as watcher:
        pe.embed(ids, weight, None).sum().backward()
    assert torch.ops.pe_kernels.embed.default in watcher.seen
    assert weight.grad.tolist() == [[1, 1], [0, 0], [2, 2]]
    edges = torch.tensor([[0, 2, 3]])
    assert func.vmap(pe.positions.packed, (0, None))(edges, 3).tolist() == [[0, 1, 0]]
    assert pe.positions.packed(edges[0], 3).tolist() == [0, 1, 0]


class Gone:
    def __get__(self, instance, owner):
        raise AttributeError


def without(path):
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    value = getattr(owner, name, None)
    if isinstance(owner, type):  # it may be inherited
        setattr(owner, name, Gone())
    elif value is not None:
        delattr(owner, name)
    from pe_kernels.core import private

    if value is not None:
        setattr(owner, name, value)
    assert path in private.missing
    use()


if __name__ == "__main__":
    assert "pe_kernels" not in sys.modules
    in_every_way(turned)  # torch imports much on first use, which each fork then has
    with Watcher():
        torch.ones(1)
    for path in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=without, args=(path,))
        process.start()
        process.join()
        print(path, process.exitcode)
