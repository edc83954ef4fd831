"""Runs the lines in docs/models.md against each model's own code."""

from pathlib import Path

import pytest
import torch

import pe_kernels as pe
from tests.encodings.recipe_models import MODELS, loss


def documented():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    table = page.split("## Models")[1].split("\n#")[0]
    recipes = []
    for row in table.strip().splitlines()[2:]:
        models, encoding, call, _ = (cell.strip(" `") for cell in row[1:-1].split("|"))
        if not models.startswith("**"):
            recipes += [(name, encoding, call) for name in models.split(", ")]
    return recipes


RECIPES = documented()


def test_the_table_and_the_tests_name_the_same_models():
    assert sorted(name for name, _, _ in RECIPES) == sorted(MODELS)


@pytest.mark.parametrize(("name", "encoding", "call"), RECIPES, ids=[row[0] for row in RECIPES])
@torch.no_grad()
def test_recipe(name, encoding, call, device):
    cases = MODELS[name]()
    for case in cases if isinstance(cases, list) else [cases]:
        names = {
            key: value.to(device) if isinstance(value, (torch.Tensor, torch.nn.Module)) else value
            for key, value in case.names.items()
        }
        names |= {"pe": pe, "torch": torch}
        with device, torch.set_grad_enabled(bool(case.gradients)):
            names["enc"] = eval(encoding, names)
            if case.state is not None:
                names["enc"].load_state_dict(case.state)
            leaves = [eval(each, names).requires_grad_() for each in case.gradients]
            ours = eval(call, names)
            found = torch.autograd.grad(loss(ours), leaves) if leaves else ()
        for own, expected in zip(found, case.gradients.values(), strict=True):
            torch.testing.assert_close(own.cpu(), expected, rtol=1e-4, atol=case.tolerance)
        ours = tuple(x.cpu() for x in ours) if isinstance(ours, tuple) else ours.cpu()
        torch.testing.assert_close(case.view(ours), case.expected, rtol=0, atol=case.tolerance)
