"""Work so small that reaching a kernel costs more than running it, beside the plain formula."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

import pe_kernels as pe
from benchmarks import recipes
from benchmarks.contenders import Contender
from benchmarks.workloads import NormRotate

# From q and k as (batch, heads, sequence, channels), their weights, and their positions.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]

CHAINED = 10
LAYERS, WIDTH, Q_HEADS, K_HEADS, HEAD = 14, 256, 4, 2, 64


def _ours(width: int) -> Attend:
    rope = pe.Rotary(width, layout="half", seq_dim=2)
    return lambda q, k, q_weight, k_weight, positions: pe.norm_rotate(
        q, k, rope, q_weight, k_weight, positions=positions
    )


def _plain(width: int, device: torch.device) -> Attend:
    angle = recipes.angles(NormRotate(1, 1, 1, 1024, width), width, device).repeat(1, 2)
    cos_table, sin_table = angle.cos().float(), angle.sin().float()

    def one(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = recipes.written_out_norm(x, weight)
        return x * cos + torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1) * sin

    def both(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, at: Tensor) -> list[Tensor]:
        cos, sin = cos_table[at], sin_table[at]
        return [one(q, q_weight, cos, sin), one(k, k_weight, cos, sin)]

    return both


def _chained(device: torch.device) -> list[Contender]:
    """One backward pass for all the calls, as in a model, so that starting it counts little."""
    shapes = [(1, 16, 4, 128), (1, 8, 4, 128), (128,), (128,)]
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    grads, positions = [torch.randn_like(x) for x in leaves[:2]], torch.arange(4, device=device)

    def run(attend: Attend) -> Sequence[Tensor]:
        q, k, q_weight, k_weight = leaves
        for _ in range(CHAINED):
            q, k = attend(q, k, q_weight, k_weight, positions)
        return q, k

    def train(attend: Attend) -> Callable[[], Sequence[Tensor]]:
        return lambda: torch.autograd.grad(run(attend), leaves, grads)

    return [Contender("ours", train(_ours(128))), Contender("eager", train(_plain(128, device)))]


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (Q_HEADS + 2 * K_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(Q_HEADS * HEAD, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(HEAD)) for _ in range(2))
        self.register_buffer("cache", torch.randn(2, 1, K_HEADS, 64, HEAD))

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        heads = self.qkv(functional.rms_norm(x, [WIDTH])).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split((Q_HEADS, K_HEADS, K_HEADS), 1)
        q, k = attend(q, k, self.q_weight, self.k_weight, positions)
        k, v = torch.cat((self.cache[0], k), 2), torch.cat((self.cache[1], v), 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.silu(self.up(functional.rms_norm(x, [WIDTH]))))


def _decoding(device: torch.device) -> list[Contender]:
    with device:
        layers = nn.ModuleList(_Layer() for _ in range(LAYERS)).requires_grad_(False)
        token, positions = torch.randn(1, 1, WIDTH), torch.tensor([64])

    def compiled(attend: Attend) -> Callable[[], Sequence[Tensor]]:
        @torch.compile(fullgraph=True, dynamic=False)
        def step(x: Tensor, positions: Tensor) -> list[Tensor]:
            for layer in layers:
                x = layer(x, positions, attend)
            return [x]

        return lambda: step(token, positions)

    ours, plain = compiled(_ours(HEAD)), compiled(_plain(HEAD, device))
    return [Contender("ours", ours), Contender("torch.compile", plain)]


WORK = {
    f"norm_rotate of four tokens with backward, {CHAINED} calls chained": _chained,
    f"a compiled decoding step of {LAYERS} layers of width {WIDTH}": _decoding,
}


def contenders(name: str, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    torch.compiler.reset()
    ours, rival = WORK[name](device)
    for found, expected in zip(ours.run(), rival.run(), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm(), f"{name} is wrong"
    return [ours, rival]
