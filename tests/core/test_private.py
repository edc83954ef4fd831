"""The package outlives the loss of any private name of torch."""

import re

import torch

from pe_kernels.core import private
from tests.support import processes
from tests.support.builds import ROOT


def test_this_torch_has_them_all():
    for_cuda = [] if torch.version.cuda or torch.version.hip else ["_C._cuda_"]
    assert [name for name in private.missing if not name.startswith(tuple(for_cuda))] == []


def test_calls_stay_right_without_each():
    module = "tests.core.without_private_names"
    result = processes.python("-m", module, *private.probed, OMP_NUM_THREADS="1")
    assert result.stdout.splitlines() == [f"{path} 0" for path in private.probed], result.stderr


def test_a_dispatch_key_that_torch_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setattr(private, "TRANSFORM_KEYS", ("Retired",))
    monkeypatch.setattr(private, "missing", [])
    private.register_for_transforms(torch.library.Library("pe_kernels", "IMPL"), "encode", print)
    assert private.missing == ["Retired"]


def test_no_other_file_uses_one():
    pattern = (
        r"\b(torch|forward_ad|functional|nn)(\.\w+)*\._(?!_)|from torch.* import .*\b_|_dynamo_m"
    )
    users = [
        path.name
        for path in ROOT.glob("pe_kernels/**/*.py")
        if re.search(pattern, path.read_text())
    ]
    assert users == ["private.py"]
