"""`python -m tritonops`: what a bug report needs, or the commands `compare` and `tune`."""

import argparse
import platform
import textwrap
from pathlib import Path

import torch
import triton

from . import __version__, registry, simulator
from .frontend.compare import command
from .frontend.compare.child import run_child
from .frontend.tune import tune
from .runtime.device import description
from .runtime.native import fast_path
from .runtime.native.module import extension

parser = argparse.ArgumentParser("python -m tritonops", description="Alone, prints its versions.")
commands = parser.add_subparsers(dest="command", metavar="{compare,tune}")
command.add_arguments(commands.add_parser("compare", description=command.DESCRIPTION))
tuner = commands.add_parser("tune", description=tune.__doc__)
tuner.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, and its arguments")
child = commands.add_parser(command.CHILD_COMMAND)  # one of the runs that `compare` starts
child.add_argument("folder", type=Path)
child.add_argument("--simulator", action="store_true")

arguments = parser.parse_args()
if arguments.command == "tune":
    raise SystemExit(tune(arguments.script))
if arguments.command == "compare":
    raise SystemExit(command.compare_script(arguments))
if arguments.command == command.CHILD_COMMAND:
    if arguments.simulator:
        simulator.install()
    run_child(arguments.folder)

print(f"tritonops {__version__}, torch {torch.__version__}, triton {triton.__version__}")
print(f"Python {platform.python_version()} on {platform.platform()}")
print(f"device: {description()}")
extension.forget_failure()
print(f"fast path: {fast_path.description()}")
print(textwrap.fill(f"ops: {', '.join(registry.names())}", 100, subsequent_indent="  "))
