"""TorchScript, for as long as torch has it."""

import pytest
import torch


def _or_skip(name):
    def call(*args, **kwargs):
        if not hasattr(torch.jit, name):
            pytest.skip(f"torch {torch.__version__} has no torch.jit.{name}")
        return getattr(torch.jit, name)(*args, **kwargs)

    return call


trace, script = _or_skip("trace"), _or_skip("script")
