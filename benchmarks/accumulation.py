"""One micro-batch, forward and backward, into a ``.grad`` that is already there."""

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks import recipes
from benchmarks.contenders import Contender
from benchmarks.workloads import Embed

WORK = Embed(1, 2048, 1024, 151936)


def contenders(dtype: torch.dtype, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    (weight,), ids = WORK.tensors(dtype, device), WORK.ids(device)
    weight.requires_grad_().grad = torch.zeros_like(weight)
    grad, sinusoid = torch.randn(*ids.shape, WORK.width).to(weight), pe.Sinusoidal(WORK.width)
    eager = recipes.eager_embed(WORK, ids, None, weight)

    def ours(sparse: bool) -> Tensor:
        return pe.embed(ids, weight, sinusoid, scale=WORK.scale, sparse=sparse)

    everyone = [
        Contender("sparse", lambda: ours(sparse=True).backward(grad)),
        Contender("dense", lambda: ours(sparse=False).backward(grad)),
        Contender("eager", lambda: eager(weight)[0].backward(grad)),
    ]
    results = []
    for each in everyone:
        weight.grad.zero_()
        each.run()
        results.append(weight.grad[ids.unique()].float())
    assert torch.equal(results[0], results[1]), "the sparse gradient differs from the dense one"
    assert (results[2] - results[0]).norm() < 0.2 * results[0].norm()  # eager sums in bfloat16
    return everyone
