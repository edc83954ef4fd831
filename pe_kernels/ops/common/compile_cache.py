"""Keeps ``torch.compile`` from serving a graph that another install of this package made.

Its cache goes by the graph that Dynamo records, which names our ops. What they become, and their
gradients, depend on our code and on the libraries that were built.
"""

import functools
import sys
import zlib
from pathlib import Path

import torch.compiler.config

from pe_kernels.core import libraries


@functools.cache
def _tag() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    checksum = zlib.crc32(b"".join(each.read_bytes() for each in sources))
    usable = [not each.problem for each in (libraries.cpu, libraries.cuda())]
    version = sys.modules["pe_kernels"].__version__
    return f" pe_kernels {version} {checksum} {usable}"


def add_to_key() -> None:
    """Called while a graph is traced, and so after the user has set a tag of their own."""
    if _tag() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _tag()
