"""Runs Python's own arguments on the mock."""

import os
import runpy
import sys
from pathlib import Path

from tests.support import mock_cuda


def main():
    arguments = sys.argv[1:]
    if not mock_cuda.MODE:  # importing the package installs the mock if the variable is set
        mode = "idle" if arguments[0] == "--idle" else "computing"
        os.environ |= {mock_cuda.VARIABLE: mode, "PYTEST_PLUGINS": mock_cuda.__name__}
        rest = arguments[mode == "idle" :]
        os.execv(sys.executable, [sys.executable, "-m", mock_cuda.__name__, *rest])
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
