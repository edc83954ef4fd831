"""Runs Python in a fresh process, for what cannot be undone or shared."""

import os
import subprocess
import sys
import textwrap

from tests.support import mock_cuda
from tests.support.builds import ROOT


def python(*arguments, check=True, cwd=ROOT, **environment):
    on_the_mock = ["-m", mock_cuda.__name__] if mock_cuda.MODE else []
    result = subprocess.run(
        [sys.executable, *on_the_mock, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def script(code, **options):
    return python("-c", textwrap.dedent(code), **options)
