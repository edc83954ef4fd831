"""Train a small Transformer on text twice: on pe_kernels, and with the usual cached tables.

    python examples/train.py [TEXT_FILE]
    torchrun --nproc-per-node 2 examples/train.py [TEXT_FILE]

Both models start from the same weights and see the same batches. Their dropout masks differ, so
the losses are close; with --dropout 0 they agree to float32 rounding.
"""

import inspect
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import corpus
import torch
from model import Size, Transformer, UsualEmbedding, UsualRotary, the_usual_way, with_kernels
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange
from training import Trainer, count, probability, text_parser

import pe_kernels as pe

BUILDERS = {"pe_kernels": with_kernels, "usual": the_usual_way}
FAR = 2**20


def start(kind: str) -> torch.device:
    """Pick this process's device and, under torchrun, join the others."""
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cpu")
    if kind == "cuda":
        if (gpus := torch.cuda.device_count()) < local_processes:
            raise ValueError(
                f"each process needs its own GPU, got {gpus} for {local_processes}; "
                "use --device cpu"
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if distributed.is_torchelastic_launched():
        if local_processes == int(os.environ["WORLD_SIZE"]):
            # Otherwise gloo listens on whatever address the host name resolves to.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
    return device


def replicated(model: nn.Module) -> nn.Module:
    """DDP, told not to send the usual model's constant tables at each step: that would slow it."""
    known = inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    return DistributedDataParallel(model, **{option: False})


def timed(work: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """The result of ``work``, and the milliseconds that it took."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    result = work()
    synchronize()
    return result, 1000 * (time.perf_counter() - began)


def position_layers(model: Transformer, size: Size, ids: Tensor) -> Callable[[], Tensor]:
    """The part of a step that the two models do differently, forward and backward."""
    qkv = torch.randn(*ids.shape, 3 * size.width, device=ids.device, requires_grad=True)
    row_grad = torch.randn(*ids.shape, size.width, device=ids.device)
    head_grads = [row_grad.unflatten(-1, (size.heads, -1))] * 3

    def work() -> Tensor:
        for _ in model.blocks:
            torch.autograd.grad(model.split(qkv), qkv, head_grads)
        return torch.autograd.grad(model.embedding(ids), model.embedding.weight, row_grad)[0]

    return work


@torch.no_grad()
def far_errors(model: Transformer, size: Size) -> dict[str, list[float]]:
    """The largest error at position ``FAR`` against float64: ours, then the usual recipe's."""
    device, position = model.embedding.weight.device, torch.tensor([FAR])

    def sin_cos(dim: int) -> tuple[Tensor, Tensor]:
        angles = FAR * 10000 ** (-torch.arange(0, dim, 2, dtype=torch.float64) / dim)
        return angles.sin(), angles.cos()

    def errors(results: list[Tensor], exact: Tensor) -> list[float]:
        return [(each.cpu().flatten() - exact).abs().max().item() for each in results]

    # The usual layers get a table of this one row: the same numbers as row FAR of a full one.
    rows = [
        model.embedding.encoding.table(position.to(device)),
        UsualEmbedding(model.embedding.weight, position).table,
    ]
    # Turning the pair (1, 0) gives the cosine and the sine themselves.
    x = (torch.arange(size.head_width) < size.head_width // 2).float().unsqueeze(0)
    turned = [
        model.rotary(x.to(device), offset=FAR),
        UsualRotary(size.head_width, position)(x, x, seq_dim=0)[0],
    ]
    return {
        "sinusoidal": errors(rows, torch.stack(sin_cos(size.width), -1).flatten()),
        "rotary": errors(turned, torch.cat(sin_cos(size.head_width)[::-1])),
    }


def show(title: str, rows: dict[str, list[float]], style: str) -> None:
    print(f"\n{title:<32}" + "".join(f"{name:>12}" for name in BUILDERS))
    for label, values in rows.items():
        print(f"  {label:<30}" + "".join(f"{value:>12{style}}" for value in values))


def run(
    tokens: Tensor, size: Size, steps: int, batch: int, dropout: float, device: torch.device
) -> None:
    parallel = distributed.is_initialized()
    rank, world = (distributed.get_rank(), distributed.get_world_size()) if parallel else (0, 1)
    models, trainers = [], []
    for build in BUILDERS.values():
        torch.manual_seed(0)
        model = build(size, dropout).to(device)
        models.append(model)
        trainers.append(Trainer(replicated(model) if parallel else model, steps, rate=5e-3))
    if rank == 0:
        parameters = sum(each.numel() for each in models[0].parameters())
        print(f"backend: {pe.backend_for(models[0].embedding.weight)}")
        print(f"device: {device}, processes: {world}, threads: {torch.get_num_threads()}")
        print(f"text: {len(tokens):,} bytes, model: {parameters:,} parameters")
        print(f"batch: {batch * world} x {size.length} bytes", flush=True)

    losses, step_times = torch.zeros(steps, 2, device=device), [[], []]
    batches = corpus.batches(tokens, batch * world, size.length, seed=0)
    progress = trange(steps, desc="training", unit="step", mininterval=0.5, disable=rank != 0)
    for step in progress:
        windows = next(batches)[rank::world].to(device)
        # The models take turns, so that other load on the machine slows both alike.
        for index, trainer in enumerate(trainers):
            losses[step, index], took = timed(partial(trainer.step, windows), device)
            step_times[index].append(took)
        progress.set_postfix(loss=f"{losses[step, 0]:.3f}", refresh=False)
    if parallel:
        distributed.all_reduce(losses)
        losses /= world
    if rank != 0:
        return

    parts = torch.arange(steps).tensor_split(min(steps, 10))
    curve = {f"steps {part[0] + 1}-{part[-1] + 1}": losses[part].mean(0).tolist() for part in parts}
    show("Training loss, nats per byte", curve, ".4f")
    gap = (losses[:, 0] - losses[:, 1]).abs().max()
    print(f"  largest gap at any step: {gap:.1e}")
    if dropout:
        print("  each draws its own dropout masks; --dropout 0 compares them exactly")

    works = [position_layers(model, size, windows[:, :-1]) for model in models]
    layer_times = zip(*([timed(work, device)[1] for work in works] for _ in range(31)), strict=True)
    times = {
        "position layers": [statistics.median(each) for each in layer_times],
        "whole step": [statistics.median(each) for each in step_times],
    }
    show("Median time with backward, ms", times, ".2f")
    show("Largest error at position 2^20", far_errors(models[0], size), ".1e")


def main(argv: list[str] | None = None) -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--steps", type=count, default=200, help="(default: %(default)s)")
    parser.add_argument(
        "--batch", type=count, default=16, help="per process (default: %(default)s)"
    )
    parser.add_argument(
        "--dropout", type=probability, default=0.1, help="of the embedding (default: %(default)s)"
    )
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="(default: cuda if there is a GPU)",
    )
    args, size = parser.parse_args(argv), Size()
    try:
        tokens = corpus.load(args.text, args.encoding, minimum=size.length + 1)
        device = start(args.device)
    except ValueError as error:
        parser.error(str(error))
    try:
        run(tokens, size, args.steps, args.batch, args.dropout, device)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
