"""`torch-modcache selftest`."""

import argparse
import json
from typing import Any

from torch_modcache.backends import find_backend
from torch_modcache.errors import ModcacheError
from torch_modcache.selftest.models import NAMES
from torch_modcache.selftest.run import as_markdown, run_selftest


def add_commands(commands: Any) -> None:
    command = commands.add_parser("selftest", help="check three small models against eager on this machine")
    command.add_argument("--device", metavar="NAME", help="default: the first accelerator, or else the CPU")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--backend", default="auto", help="default: auto")
    command.add_argument("--model", choices=NAMES, action="append", help="only this one; may be repeated")
    command.add_argument("--skip-torch-compile", action="store_true", help="do not time torch.compile")
    command.set_defaults(run=_selftest)


def _selftest(options: argparse.Namespace) -> None:
    if options.backend != "auto":
        find_backend(options.backend)
    findings = run_selftest(options.device, options.backend, options.model or NAMES, not options.skip_torch_compile)
    print(json.dumps(findings) if options.json else as_markdown(findings))
    if not findings["passed"]:
        raise ModcacheError("the self-test has failed")
