"""`python -m tritonops`: what a bug report needs."""

import platform
import textwrap

import torch
import triton

from . import __version__, registry
from .runtime import router
from .runtime.device import description

print(f"tritonops {__version__}, torch {torch.__version__}, triton {triton.__version__}")
print(f"Python {platform.python_version()} on {platform.platform()}")
print(f"device: {description()}")
print(f"router: {router.description()}")
print(textwrap.fill(f"ops: {', '.join(registry.names())}", 100, subsequent_indent="  "))
