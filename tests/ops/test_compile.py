"""The registered ops, under opcheck and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import pe_kernels as pe
from pe_kernels.core.spec import LEARNED
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from tests.support import backends, ops, processes
from tests.support.oracle import assert_same_bits


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["add", "embed", "rotate", "embed_backward"])
@pytest.mark.slow_on("triton", "cuda")
def test_opcheck(device, name):
    def values(*shape):
        return torch.randn(shape, device=device).transpose(0, -2).requires_grad_()

    ids, offsets = torch.randint(4, (2, 3), device=device), torch.tensor([1, 2], device=device)
    sinusoid, rope = pe.Sinusoidal(8)._spec, pe.Rotary(4, layout="half", start=2)._spec
    padded = {"scale": 2.0, "padding_idx": 1}
    learned = {"offsets": offsets, "offset": 1, "spec": LEARNED, "encode_padding": False}
    args = {
        "add": AddArgs(values(3, 2, 8), positions=ids.float(), offset=5, spec=sinusoid, scale=2.0),
        "embed": EmbedArgs(ids, values(4, 8), values(9, 8), **learned, **padded),
        "rotate": ops.rope_args(
            values(3, 4, 2, 8), rope, k=values(3, 1, 2, 8), positions=ids, seq_dim=2
        ),
        "embed_backward": EmbedBackwardArgs(ids, values(3, 2, 8), num_rows=5, **padded),
    }
    ops.opcheck(args[name])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = pe.Embedding(20, 16, pe.Learned(200, 16), scale=4.0, padding_idx=0)
        self.sinusoid, self.rope = pe.Sinusoidal(16), pe.Rotary(8, layout="half")

    def forward(self, ids, offset):
        x = self.sinusoid(self.embedding(ids, offset=offset), offset=offset)
        x = (x + self.sinusoid.table(ids)).unflatten(-1, (2, 8)).transpose(1, 2)
        q, k = self.rope(x, x[:, :1], offset=offset, seq_dim=2)
        return torch.cat((q, k), 1)  # no sum that Inductor could reorder


def assert_like_eager(compiled, model, *arguments):
    results = []
    for function in (compiled, model):
        y = function(*arguments)
        results.append([y, *torch.autograd.grad(y, list(model.parameters()), y.detach())])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow_on("triton", "cuda", "reference")
def test_inductor_forward_and_backward(device, dynamic):
    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    assert_like_eager(compiled, model, torch.randint(20, (2, 5), device=device), 3)


@pytest.mark.slow_on("triton", "cuda")
def test_new_lengths_and_offsets_make_at_most_three_graphs(device):
    model, counter = Model().to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for n in range(4 if backends.is_interpreted() else 20):
        assert_like_eager(compiled, model, torch.randint(20, (2, n + 1), device=device), 7 * n)
    assert counter.frame_count <= 3


def test_fullgraph_from_the_very_first_call():
    processes.script(
        """
        import torch, pe_kernels as pe

        rope, x = pe.Rotary(8, layout="half"), torch.randn(3, 8)
        y = torch.compile(rope, fullgraph=True, backend="aot_eager")(x)
        assert torch.equal(y, rope(x))
        """
    )


def test_compiled_code_follows_use_backend():
    rope, x = pe.Rotary(64, layout="half"), torch.randn(50, 64)
    compiled, results = torch.compile(rope, fullgraph=True, backend="aot_eager"), []
    for name in ("cpp", "reference"):
        with pe.use_backend(name):
            results.append(compiled(x))
            assert_same_bits(results[-1], rope(x))
    assert not torch.equal(*results)


def test_one_compiled_function_tells_encodings_apart():
    compiled = torch.compile(lambda encoding, x: encoding(x), fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 8)
    for base in (10.0, 100.0):
        rope = pe.Rotary(8, layout="half", base=base)
        assert_same_bits(compiled(rope, x), rope(x))
