"""All that a stored answer depends on, besides the question itself."""

import functools
import hashlib
import sys
from pathlib import Path

import torch
import triton

from ...compat.dispatcher import is_deterministic
from ...compat.jit import compiler_settings
from ..device import device_type, drivers, name_of, sizes_of, target_of
from ..winners import winners_on


def _source_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# At import, since an upgrade may replace the files while this process runs the old code.
SOURCE_DIGEST = _source_digest()
_VERSIONS = (
    SOURCE_DIGEST,
    sys.version,
    str(torch.__version__),
    torch.version.git_version,
    triton.__version__,
)


def for_any_answer() -> tuple[object, ...]:
    """These settings choose among PyTorch's decompositions, and its results' layouts."""
    backends = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    return _VERSIONS, device_type(), is_deterministic(), backends


def for_a_plan(device: torch.device) -> tuple[object, ...]:
    """What its tiles were chosen for, and what its kernels were compiled for."""
    winners = repr(winners_on(device))
    return _gpu(drivers.active, device), compiler_settings(), winners


@functools.cache
def _gpu(driver: object, device: torch.device) -> tuple[object, ...]:
    return type(driver).__name__, name_of(device), repr(target_of(device)), sizes_of(device)
