"""The package outlives the loss of any private name of torch."""

import re
from pathlib import Path

import torch

from pe_kernels.core import private
from tests.support import processes


def test_this_torch_has_them_all():
    assert private.missing == []


def test_calls_stay_right_without_each():
    module = "tests.core.without_private_names"
    result = processes.python("-m", module, *private.probed, OMP_NUM_THREADS="1")
    assert result.stdout.splitlines() == [f"{path} 0" for path in private.probed], result.stderr


def test_a_dispatch_key_that_torch_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setattr(private, "TRANSFORM_KEYS", ("Retired",))
    monkeypatch.setattr(private, "missing", [])
    private.register_for_transforms(torch.library.Library("pe_kernels", "IMPL"), "rope", print)
    assert private.missing == ["Retired"]


def test_no_other_file_uses_one():
    pattern = (
        r"\b(torch|forward_ad|functional|nn)(\.\w+)*\._(?!_)|from torch.* import .*\b_|_dynamo_m"
    )
    package = Path(private.__file__).parents[1]
    users = [path.name for path in package.rglob("*.py") if re.search(pattern, path.read_text())]
    assert sorted(users) == ["private.py", "private_compile.py"]
