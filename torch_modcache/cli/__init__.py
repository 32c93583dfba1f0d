"""The `torch-modcache` command."""

import argparse
import sys
from collections.abc import Sequence

from torch_modcache.cli import cache, devices, encryption, packing, selftest, serving
from torch_modcache.cpp import cmake_dir
from torch_modcache.encryption.keys import looks_like_a_key
from torch_modcache.errors import ModcacheError
from torch_modcache.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-modcache", description="Compile a PyTorch model once, and start warm.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="time a cold start, a warm start and steady speed, beside eager")
    demo.add_argument("--model", metavar="NAME", help="a Hugging Face model (default: a built-in transformer)")
    demo.add_argument("--backend", default="auto", help="default: auto")
    demo.set_defaults(run=_demo)
    cache.add_commands(commands)
    devices.add_commands(commands)
    encryption.add_commands(commands)
    packing.add_commands(commands)
    serving.add_commands(commands)
    selftest.add_commands(commands)
    cmake = commands.add_parser("cmake-dir", help="print the folder of the C++ loader's CMake package")
    cmake.set_defaults(run=lambda options: print(cmake_dir()))

    arguments = sys.argv[1:] if arguments is None else arguments
    if any(map(looks_like_a_key, arguments)):  # before parsing, whose errors repeat what they refuse
        parser.error("a key does not belong on the command line, where others can read it; put it in a file")
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ModcacheError, OSError, ValueError) as error:
        print(f"torch-modcache: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _demo(options: argparse.Namespace) -> None:
    from torch_modcache.demo.run import run_demo

    run_demo(options.model, options.backend)
