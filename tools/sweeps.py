"""Which cases of each sweep are quick. They change whenever the package's source does."""

import os
import zlib
from pathlib import Path

_SOURCES = sorted((Path(__file__).parents[1] / "tritonops").rglob("*.py"))
SWEEP_SEED = int(
    os.environ.get("SWEEP_SEED") or zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))
)
