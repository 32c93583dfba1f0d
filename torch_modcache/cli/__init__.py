"""The `torch-modcache` command."""

import argparse
import sys
from collections.abc import Sequence

from torch_modcache.cli import cache, devices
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
