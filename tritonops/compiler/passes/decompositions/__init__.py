"""ATen's ops in terms of those that have a rule in `lowering`.

To add one, write its function in the file of its family. Sizes may be symbols there. A function
gives `NotImplemented` for a call that it leaves as it is.
"""

# For the tables.
from . import indexing, matmuls, norms, positions, reductions, views, windows  # noqa: F401
from .table import RESTATED, decompositions

__all__ = ["RESTATED", "decompositions"]
