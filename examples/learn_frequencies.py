"""Learn the frequencies of a rotation with pe.LearnedRotary, beside the same model in plain torch.

    python examples/learn_frequencies.py

Each head must fetch the patch at its own distance in an image, such as one row up and two columns
left. Its query and key are constants, so only their rotation can tell it where to look. Each head
has its own frequencies for rows and for columns, as in RoPE-Mixed.
"""

import argparse
import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from training import count

import pe_kernels as pe

SIDE, HEAD_WIDTH, BATCH = 8, 16, 16
SHIFTS = ((1, 2), (0, -3), (-2, 1))  # of each head, in rows and columns
POSITIONS = pe.positions.grid(SIDE, SIDE)


class Fetch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fused = True
        frequencies = 0.1 * torch.randn(2, len(SHIFTS), HEAD_WIDTH // 2)  # too slow to aim with
        self.rope = pe.LearnedRotary(frequencies, layout="half", seq_dim=2)
        self.query_and_key = nn.Parameter(torch.randn(2, 1, len(SHIFTS), 1, HEAD_WIDTH))

    def plain_rotation(self, x: Tensor) -> Tensor:
        angles = torch.einsum("sa,ahp->hsp", POSITIONS.float(), self.rope.frequencies)
        (u, v), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat((u * cos - v * sin, v * cos + u * sin), -1)

    def forward(self, patches: Tensor) -> Tensor:
        """From (batch, patches) to (batch, heads, patches)."""
        q, k = self.query_and_key.expand(-1, -1, -1, SIDE * SIDE, -1)
        if self.fused:
            q, k = self.rope(q, k, positions=POSITIONS)
        else:
            q, k = self.plain_rotation(q), self.plain_rotation(k)
        weights = (q @ k.mT / HEAD_WIDTH**0.5).softmax(-1)
        return torch.einsum("hqk,bk->bhq", weights[0], patches)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=count, default=300, help="(default: %(default)s)")
    steps = parser.parse_args(argv).steps
    torch.manual_seed(0)
    fused = Fetch()
    plain, frozen = copy.deepcopy(fused), copy.deepcopy(fused)
    plain.fused, frozen.rope.freeze = False, True
    models = {"LearnedRotary": fused, "plain torch": plain, "frozen": frozen}
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.02) for model in models.values()]

    print(f"{'':14}", *(f"{name:>13}" for name in models))
    for step in range(1, steps + 1):
        images, losses = torch.randn(BATCH, SIDE, SIDE), []
        targets = torch.stack([images.roll(shift, (1, 2)) for shift in SHIFTS], 1).flatten(2)
        for model, optimizer in zip(models.values(), optimizers, strict=True):
            loss = functional.mse_loss(model(images.flatten(1)), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if step == 1 or step % max(1, steps // 10) == 0:
            print(f"  {f'loss at {step}':12}", *(f"{loss:13.5f}" for loss in losses))


if __name__ == "__main__":
    main()
