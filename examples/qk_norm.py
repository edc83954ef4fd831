"""Train a small Qwen3-style model with pe.norm_rotate, beside the same model written the usual way.

    python examples/qk_norm.py [TEXT_FILE]

Both start from the same weights and see the same batches, so their losses should agree.
"""

import copy
import time

import corpus
import torch
from model import UsualRotary
from torch import Tensor, nn
from torch.nn import functional
from training import Trainer, count, text_parser

import pe_kernels as pe

WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, LAYERS, LENGTH, BATCH = 96, 4, 2, 32, 2, 128, 8
EPS = 1e-6


class Attention(nn.Module):
    """Grouped-query attention that norms each head of q and k before it rotates them."""

    def __init__(self) -> None:
        super().__init__()
        self.fused = True
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)
        # The model keeps its norm modules, and so its state dict, whichever way it runs.
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_WIDTH, EPS), nn.RMSNorm(HEAD_WIDTH, EPS)
        self.rope = pe.Rotary(HEAD_WIDTH, layout="half")
        self.usual_rope = UsualRotary(HEAD_WIDTH, torch.arange(LENGTH))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        q, k, v = heads.split((HEADS, KV_HEADS, KV_HEADS), 1)  # views, which are not copied
        if self.fused:
            weights = self.q_norm.weight, self.k_norm.weight
            q, k = pe.norm_rotate(q, k, self.rope, *weights, eps=EPS, seq_dim=2)
        else:
            q, k = self.usual_rope(self.q_norm(q), self.k_norm(k), seq_dim=2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, EPS), nn.RMSNorm(WIDTH, EPS)
        self.attention = Attention()
        self.gate_and_up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def build() -> dict[str, nn.Module]:
    fused = nn.Sequential(
        nn.Embedding(256, WIDTH),
        *(Layer() for _ in range(LAYERS)),
        nn.RMSNorm(WIDTH, EPS),
        nn.Linear(WIDTH, 256, bias=False),
    )
    usual = copy.deepcopy(fused)
    for module in usual.modules():
        if isinstance(module, Attention):
            module.fused = False
    return {"norm_rotate": fused, "usual": usual}


def main(argv: list[str] | None = None) -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--steps", type=count, default=200, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        tokens = corpus.load(args.text, args.encoding, LENGTH + 1)
    except ValueError as error:
        parser.error(str(error))
    torch.manual_seed(0)
    trainers = {name: Trainer(model, args.steps, 3e-3) for name, model in build().items()}
    seconds, batches = dict.fromkeys(trainers, 0.0), corpus.batches(tokens, BATCH, LENGTH, seed=0)

    print(f"{'':14}", *(f"{name:>12}" for name in trainers))
    for step in range(1, args.steps + 1):
        windows, losses = next(batches), []
        for name, trainer in trainers.items():
            start = time.perf_counter()
            losses.append(float(trainer.step(windows)))
            seconds[name] += time.perf_counter() - start
        if step == 1 or step % max(1, args.steps // 10) == 0:
            print(f"  {f'loss at {step}':12}", *(f"{loss:12.5f}" for loss in losses))
    print(
        f"  {'ms a step':12}", *(f"{1000 * each / args.steps:12.1f}" for each in seconds.values())
    )


if __name__ == "__main__":
    main()
