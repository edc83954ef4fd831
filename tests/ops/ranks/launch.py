"""``python -m tests.ops.ranks.launch FOLDER CASE...`` writes each outcome to ``FOLDER/CASE``.

Importing torch takes longer than most cases, so it is done once and the ranks are forked.
"""

import datetime
import os
import pathlib
import socket
import sys
import tempfile

import torch
from torch import distributed, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from tests.ops.ranks import CASES, angles, dropout, dtensors, norms, patched_models, training  # noqa: F401

PASSED = "passed"


def run_rank(rank, world, store, folder, names):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world, rank)
    mesh = init_device_mesh("cpu", (world,))
    for name in names:
        torch.manual_seed(0)  # so every rank draws the same whole tensors
        CASES[name][1](mesh)
        distributed.barrier()
        if rank == 0:
            (folder / name).write_text(PASSED)
        distributed.barrier()
    distributed.destroy_process_group()


def main(folder, names):
    interfaces = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if "lo0" in interfaces else "lo"
    # A failure leaves the ranks out of step, so the remaining cases get new ones.
    while left := [name for name in names if not (folder / name).exists()]:
        world = CASES[left[0]][0]
        batch = [name for name in left if CASES[name][0] == world]
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (world, f"{scratch}/store", folder, batch)
            try:
                multiprocessing.start_processes(run_rank, arguments, world, start_method="fork")
            except (ProcessExitedException, ProcessRaisedException) as error:
                failed = next((name for name in batch if not (folder / name).exists()), batch[-1])
                (folder / failed).write_text(str(error))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:])
