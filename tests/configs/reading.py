"""What the tests of ``Rotary.from_config`` share. Expected values come from the formulas here."""

import math

import pytest
import torch

import pe_kernels as pe

HEAD = {"head_dim": 8, "rope_theta": 100.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_GAIN = 1 + 0.1 * math.log(4)
FULL, SLIDING = "full_attention", "sliding_attention"


def read(config, **options):
    return pe.Rotary.from_config(config, **{"layout": "half"} | options)


def read_without(config, key, reason="", **options):
    """The rotation of a config that is refused for ``key``, unless that is ignored."""
    with pytest.raises(ValueError, match=rf"got {key} \(.*{reason}.* ignore=\('{key}',\)$"):
        read(config, **options)
    return read(config, ignore=(key,), **options)


def ladder(base=100.0, dim=8):
    return base ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim)


def yarn(base=100.0, dim=8, fast=32, slow=1, truncate=True):
    """The frequencies of ``YARN``."""
    low, high = (dim / 2 * math.log(64 / (2 * math.pi * turns), base) for turns in (fast, slow))
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low = max(low, 0)
    slowed = ((torch.arange(dim // 2, dtype=torch.float64) - low) / (high - low)).clamp(0, 1)
    return ladder(base, dim) * (1 - slowed + slowed / 4)


def assert_turns(rope, frequencies, *, head=None, start=0, gain=1.0):
    """``rope`` turns a head as these values say, and copies its other channels."""
    dim = 2 * len(frequencies)
    x = torch.randn(5, head or dim, dtype=torch.float64)
    angles = torch.arange(5.0, dtype=torch.float64)[:, None] * frequencies
    turned = torch.complex(*x[:, start : start + dim].chunk(2, -1)) * gain * torch.exp(1j * angles)
    expected = x.clone()
    expected[:, start : start + dim] = torch.cat((turned.real, turned.imag), -1)
    torch.testing.assert_close(rope(x), expected, rtol=0, atol=1e-12)
