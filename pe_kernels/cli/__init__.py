"""``python -m pe_kernels``."""

import argparse
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pe_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="run every available backend against float64")
    pictures = commands.add_parser("plot", help="draw the standard pictures as PNG files")
    pictures.add_argument("directory", nargs="?", type=Path, default=Path("plots"))
    arguments = parser.parse_args()
    if arguments.command == "check":
        from pe_kernels.cli.check import check

        return 0 if check() else 1
    try:
        from pe_kernels.plot import save_all

        print(*save_all(arguments.directory), sep="\n")
    except (ImportError, OSError) as error:
        parser.exit(1, f"{error}\n")
    return 0
