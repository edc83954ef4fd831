"""Several gloo processes on loopback give what one process gives. The cases are in ``ranks/``."""

import pathlib
import subprocess
import sys

import pytest
import torch

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("this build of torch has no gloo", allow_module_level=True)

from tests.ops.ranks import launch

pytestmark = pytest.mark.thorough

ROOT = pathlib.Path(__file__).parents[2]
SLOW = {"out[True]", "compiled_rotation[inductor]", "compiled_for_changing_lengths_and_offsets"}
SLOW |= {"compiled_embedding[width]", "compiled_parallel_style_with_a_learned_table"}
SLOW |= {"context_parallel_video[patched_first]", "two_mesh_dims_embedding"}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Runs all the selected cases in one launch."""
    folder = tmp_path_factory.mktemp("ranks")
    items = [item for item in request.session.items if item.name.startswith("test_ranks[")]
    names = [item.callspec.params["name"] for item in items if not item.get_closest_marker("skip")]
    command = [sys.executable, "-m", launch.__name__, folder, *names]
    subprocess.run(command, cwd=ROOT, check=True, timeout=1800)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in launch.CASES]
)
def test_ranks(outcomes, name):
    outcome = (outcomes / name).read_text()
    if outcome != launch.PASSED:
        pytest.fail(outcome, pytrace=False)


def test_other_tensors_do_not_import_dtensor():
    script = """
import sys, torch, pe_kernels as pe
class Other(torch.Tensor): pass
for x in (torch.ones(2, 4), torch.ones(2, 4).as_subclass(Other)):
    pe.Sinusoidal(4)(x)
assert not {"torch.distributed.tensor", "pe_kernels.ops.common.dtensor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
