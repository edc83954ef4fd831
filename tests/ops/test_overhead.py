"""How much Python of ours a call runs."""

import sys
from pathlib import Path

import torch

import pe_kernels as pe

PACKAGE = str(Path(pe.__file__).parent)
IDS = torch.tensor([[1, 0, 3]])


def entered(run):
    """The name of each function of the package that `run` enters, once for each time."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    run()  # the first call fills caches, or compiles
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return names


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = pe.Embedding(5, 16, pe.Learned(9, 16), scale=2.0, dropout=0.1)
        self.sinusoid, self.rope = pe.Sinusoidal(16), pe.Rotary(8, layout="half", seq_dim=1)
        self.learned = pe.LearnedRotary(torch.rand(2, 4), layout="half", seq_dim=1)
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, ids):
        x = self.sinusoid(self.embedding(ids), dropout=0.1).unflatten(-1, (2, 8))
        q, k = pe.norm_rotate(*self.rope(x, x[:, :, :1]), self.rope, self.weight, self.weight)
        table = pe.RotaryTable(x[0].detach().cos()[:, 0], x[0].detach().sin()[:, 0], layout="half")
        q = table(self.learned(q), seq_dim=1)
        cache = self.rope(k.detach(), out=torch.empty_like(k))
        return (q * k + cache).sum()


def test_a_compiled_training_step_enters_none():
    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=True)
    assert entered(lambda: compiled(IDS).backward()) == []
    assert all(each.grad.any() for each in model.parameters())
    assert entered(lambda: model(IDS).backward())  # or the count would prove nothing


def test_nor_does_a_graph_that_is_compiled_in_inference_mode():
    torch.compiler.reset()
    compiled = torch.compile(Model().eval(), fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        assert entered(lambda: compiled(IDS)) == []


def test_a_default_device_does_not_send_a_call_the_long_way():
    rope, x = pe.Rotary(8, layout="half"), torch.ones(3, 8)
    with torch.device("cpu"):
        assert "dispatch" not in entered(lambda: rope(x))
