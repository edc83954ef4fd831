"""How many kernels a call launches and compiles, and what the hardware makes of them."""

import functools

import pytest
import torch

import pe_kernels as pe
from tests.backends.gpu.common import LONG, ROTARY, Model, inputs, launches
from tests.support import backends, mock_cuda
from tests.test_embed_sum import Layer
from tests.test_embed_sum import inputs as layer_inputs

pytestmark = pytest.mark.gpu


def test_a_forward_call_is_one_launch_and_allocates_only_its_outputs(device):
    q, k = (torch.randn(2, LONG, heads, 64, device=device).transpose(1, 2) for heads in (8, 2))
    embedding, (ids, _) = Model().embedding.to(device), inputs(device, LONG)
    rope, offset = ROTARY.build(), torch.tensor([3, 4], device=device)
    for call in (lambda: rope(q, k, offset=offset, seq_dim=2), lambda: [embedding(ids)]):
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        count, outputs = launches(call)
        size = sum(y.nbytes for y in outputs)
        assert (count, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) == (1, size)
        del outputs


def forward_and_backward(call, leaves):
    call()
    forward, outputs = launches(call)
    grads = [y.detach() for y in outputs]
    return forward, launches(lambda: torch.autograd.grad(outputs, leaves, grads))[0]


@pytest.mark.parametrize(
    ("angles", "across_heads", "has_weights", "expected"),
    [
        ("fixed", False, False, (1, 1)),
        ("fixed", False, True, (1, 2)),
        ("fixed", True, True, (1, 2)),
        ("table", False, True, (1, 2)),
        ("learned", False, True, (2, 3)),  # each pass first converts the frequencies
    ],
)
def test_norm_rotate(device, angles, across_heads, has_weights, expected):
    with device:
        q, k = (torch.randn(2, LONG // 8, 2, 64, requires_grad=True) for _ in range(2))
        weights = [torch.randn(64, requires_grad=True) for _ in range(2 * has_weights)]
        encoding = {
            "fixed": ROTARY.build(),
            "table": pe.RotaryTable(*torch.randn(2, LONG // 8, 64), layout="half"),
            "learned": pe.LearnedRotary(torch.rand(2, 32), layout="half"),
        }[angles]
    options = {"across_heads": across_heads, "seq_dim": 1}
    call = functools.partial(pe.norm_rotate, q, k, encoding, *weights, **options)
    assert forward_and_backward(call, [q, k, *weights]) == expected


def test_a_whole_input_layer_is_one_launch(device):
    layer, given = Layer().to(device), layer_inputs(device=device)
    layer(*given)
    assert launches(lambda: layer(*given))[0] == 1


def test_learned_frequencies_without_a_norm(device):
    q = torch.randn(2, LONG // 8, 8, 64, device=device, requires_grad=True)
    rope = pe.LearnedRotary(torch.rand(4, 32, device=device), layout="half", seq_dim=1)
    assert forward_and_backward(lambda: [rope(q)], [q, rope.frequencies]) == (2, 3)


def test_the_gradient_of_a_lookup_is_four_launches(device):
    ids = torch.randint(9, (2, 8 if backends.is_interpreted() else 32768), device=device)
    weight, rope = torch.randn(9, 64, device=device, requires_grad=True), ROTARY.build()
    assert forward_and_backward(lambda: [pe.embed(ids, weight, rope, dropout=0.1)], weight)[1] == 4


@pytest.fixture
def idle(monkeypatch):
    """Launches do nothing, and the memory that they would write is never touched."""
    if not backends.MOCK:
        pytest.skip("it needs hundreds of gigabytes, which only the mock has")
    monkeypatch.setattr(mock_cuda.controls(), "is_idle", True)
    mock_cuda.controls().free_bytes += 2**42
    yield
    torch.cuda.empty_cache()
    mock_cuda.controls().free_bytes -= 2**42


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_no_new_length_batch_or_offset_compiles_and_every_grid_is_legal(device, idle, monkeypatch):
    from triton import knobs

    from pe_kernels.ops.common.triton import launch

    def load(described, load=launch.load):
        assert described.programs * described.warps * 64 < 2**32, "HIP counts threads in 32 bits"
        return load(described)

    def run(batch, length, offset):
        with device:
            x = torch.empty(batch, length, 32, 128, dtype=torch.bfloat16, requires_grad=True)
            ids = torch.empty(batch, length, dtype=torch.int64)
        weight, rope = x.new_empty(128, requires_grad=True), pe.Rotary(128, layout="half")
        rope(x, offset=offset, seq_dim=1)
        pe.embed(ids, x.new_empty(2**25, 128), pe.Sinusoidal(128), offset=offset)
        y = pe.norm_rotate(x, None, rope, weight, offset=offset, seq_dim=1)
        torch.autograd.grad(y, [x, weight], y)

    monkeypatch.setattr(launch, "load", load)
    for batch, length in ((1, 1), (1, 2), (8, 9)):  # one token, one sequence, and a batch
        run(batch, length, 0)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "kernel_load_start_hook", lambda *x: compiled.append(x[2]))
    shapes = [(3, 16), (2, 17), (65537, 2), (1, 600000), (1, 2**24 + 3), (8, 4096)]
    for n, shape in enumerate(shapes):
        run(*shape, offset=(0, 1, 16, 2**40)[n % 4])
    assert compiled == []
    pe.Rotary(22, layout="half")(torch.empty(2, 22, device=device))
    assert compiled  # or the hook would prove nothing


@pytest.mark.not_on_the_mock("the sine is the host's")
def test_the_hardware_sine_keeps_the_contract_at_every_phase(device):
    """With a step of 2**-32 turns, 2**32 positions visit every angle that a kernel can form."""
    frequency, count = 2 * torch.pi / 2**32, 2**26
    rope = pe.Rotary(2, layout="half", frequencies=[frequency])
    x, worst = torch.tensor([1.0, 0], device=device).expand(count, 2), 0.0
    for start in range(-(2**31), 2**31, count):
        angles = torch.arange(start, start + count, device=device).double() * frequency
        error = rope(x, offset=start) - torch.stack((angles.cos(), angles.sin()), -1)
        worst = max(worst, error.abs().max().item())
    print(f"largest error {worst:.3g}")
    # What is left of 1e-6 covers a frequency's rounding to float64, at 2**31, and a fraction.
    assert worst < 7e-7
