"""Train a small sequential recommender with pe.embed_sum, beside the same model in plain torch.

    python examples/recommender.py

The shoppers are simulated. Each model starts from the same weights and sees the same batches, so
their losses should agree.
"""

import argparse
import copy
import time

import torch
from torch import Tensor, nn
from torch.nn import functional
from training import count

import pe_kernels as pe

WIDTH, LENGTH, BATCH, NEGATIVES, ACTIONS, BESTSELLERS = 64, 32, 32, 128, 4, 300
WAYS = ("plain torch", "embed_sum", "and sparse")


class Recommender(nn.Module):
    """As SASRec: one causal layer, and the items' table also scores the next item."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.fused = False
        self.items, self.actions = nn.Embedding(items, WIDTH), nn.Embedding(ACTIONS, WIDTH)
        self.places, self.norm = nn.Embedding(LENGTH, WIDTH), nn.LayerNorm(WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True)
        for table in (self.items, self.actions, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, history: Tensor, actions: Tensor, negatives: Tensor) -> Tensor:
        """The loss of each next item among some others."""
        ids, at = history[:, :-1], torch.arange(LENGTH)
        if self.fused:
            terms = (self.items, ids), (self.actions, actions), (self.places, at)
            x = pe.embed_sum(*terms, norm=self.norm, scale=WIDTH**0.5)
        else:
            x = self.norm(self.items(ids) * WIDTH**0.5 + self.actions(actions) + self.places(at))
        x = self.layer(x, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        right = (x * self.items(history[:, 1:])).sum(-1, keepdim=True)
        scores = torch.cat((right, x @ self.items(negatives).T), -1)
        return -functional.log_softmax(scores, -1)[..., 0].mean()


def build(items: int) -> dict[str, Recommender]:
    first = Recommender(items)
    models = {way: copy.deepcopy(first) for way in WAYS}
    models["embed_sum"].fused = models["and sparse"].fused = True
    table = models["and sparse"].items
    # Backward then adds the batch's rows to this, and writes no table of zeros.
    table.sparse, table.weight.grad = True, torch.zeros_like(table.weight)
    return models


def shoppers(follows: Tensor, items: int) -> tuple[Tensor, Tensor, Tensor]:
    """Mostly, each buys the bestseller that follows the last one."""
    history = [torch.randint(len(follows), (BATCH,))]
    for _ in range(LENGTH):
        whim = torch.randint(len(follows), (BATCH,))
        history.append(torch.where(torch.rand(BATCH) < 0.8, follows[history[-1]], whim))
    negatives = torch.cat([torch.randint(n, (NEGATIVES // 2,)) for n in (len(follows), items)])
    return torch.stack(history, 1), torch.randint(ACTIONS, (BATCH, LENGTH)), negatives


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=count, default=60, help="(default: %(default)s)")
    parser.add_argument("--items", type=count, default=200_000, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    models, follows = build(args.items), torch.randperm(min(BESTSELLERS, args.items))
    optimizers = [torch.optim.Adam(x.parameters(), 1e-2, fused=True) for x in models.values()]
    seconds = dict.fromkeys(models, 0.0)

    print(f"{'':14}", *(f"{way:>12}" for way in models))
    for step in range(1, args.steps + 1):
        batch, losses = shoppers(follows, args.items), []
        for (way, model), optimizer in zip(models.items(), optimizers, strict=True):
            start = time.perf_counter()
            optimizer.zero_grad(set_to_none=not model.items.sparse)
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            seconds[way] += time.perf_counter() - start
            losses.append(loss.item())
        if step == 1 or step % max(1, args.steps // 10) == 0:
            print(f"  {f'loss at {step}':12}", *(f"{loss:12.5f}" for loss in losses))
    print(f"  {'ms a step':12}", *(f"{1000 * x / args.steps:12.1f}" for x in seconds.values()))
    print("With a large table, the sparse gradient gains more than any kernel can.")


if __name__ == "__main__":
    main()
