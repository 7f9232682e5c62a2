"""usage: python -m tests.cuda_stand_in COMMAND [ARG ...]

Runs a command, and every Python that it starts, on the stand-in."""

import os
import sys

from .build import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
