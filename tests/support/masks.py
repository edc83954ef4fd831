"""Dropout's mask from its definition, in numpy. test_dropout.py checks the generator here."""

import numpy
import torch

WORD = numpy.uint64(0xFFFFFFFF)


def philox(counter, key):
    """Philox4x32-10 of Salmon et al., 2011."""
    (a, b, c, d), (low, high) = map(numpy.uint64, counter), key
    for _ in range(10):
        first, second = a * numpy.uint64(0xD2511F53), c * numpy.uint64(0xCD9E8D57)
        a, c = second >> 32 ^ b ^ numpy.uint64(low), first >> 32 ^ d ^ numpy.uint64(high)
        b, d = second & WORD, first & WORD
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a, b, c, d


def factors(seed, shape, p, token_numbers=None):
    """What multiplies each element of an output of `shape`, in float64."""
    if not p:
        return torch.ones(shape, dtype=torch.float64)
    *tokens, width = shape
    if token_numbers is None:
        token_numbers = torch.arange(torch.Size(tokens).numel()).view(tokens)
    index = (token_numbers.cpu()[..., None] * width + torch.arange(width)).numpy().view("uint64")
    counter, seed = index >> 3, int(seed) % 2**64
    words = philox((counter & WORD, counter >> 32, 0, 0), (seed % 2**32, seed >> 32))
    bits = numpy.choose((index // 2 % 4).astype(int), words) >> (index % 2 * 16) & 0xFFFF
    return torch.from_numpy(bits >= round(p * 65536)).double() * (0 if p == 1 else 1 / (1 - p))


def next_seed(device):
    """The one that the next call with dropout will draw."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        return int(torch.randint(2**63 - 1, (), device=device))
