"""`python -m tritonops`: what a bug report needs, or with `tune` the tuner."""

import argparse
import platform
import textwrap

import torch
import triton

from . import __version__, registry
from .frontend.tune import tune
from .runtime.device import description
from .runtime.native import fast_path
from .runtime.native.module import extension

parser = argparse.ArgumentParser("python -m tritonops", description="Alone, prints its versions.")
tuner = parser.add_subparsers(dest="command").add_parser("tune", description=tune.__doc__)
tuner.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, and its arguments")
if (arguments := parser.parse_args()).command:
    raise SystemExit(tune(arguments.script))

print(f"tritonops {__version__}, torch {torch.__version__}, triton {triton.__version__}")
print(f"Python {platform.python_version()} on {platform.platform()}")
print(f"device: {description()}")
extension.forget_failure()
print(f"fast path: {fast_path.description()}")
print(textwrap.fill(f"ops: {', '.join(registry.names())}", 100, subsequent_indent="  "))
