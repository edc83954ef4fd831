"""What the demo and the experiment share: the loss, the optimiser step and the text arguments."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


def next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """Mean cross-entropy, in nats per byte, of each token given those before it."""
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


class Trainer:
    """Adam. The rate rises over the first tenth of the steps, then falls towards zero."""

    def __init__(self, model: nn.Module, steps: int, rate: float) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), rate, (0.9, 0.99), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )

    def step(self, windows: Tensor) -> Tensor:
        loss = next_token_loss(self.model, windows)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()


def count(text: str) -> int:
    """An argument that is a whole number, 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, got {text!r}")
    return float(text)


def text_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: pydoc_data)")
    parser.add_argument(
        "--encoding", help="of the file (default: by its byte order mark, or UTF-8)"
    )
    return parser
