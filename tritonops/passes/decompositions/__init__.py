"""ATen's ops in terms of those that have a rule in `lowering`.

To add one, write its function in the file of its family. Sizes may be symbols there. A function
gives `NotImplemented` for a call that it leaves as it is.
"""

from . import indexing, positions, reductions, views  # noqa: F401 - which fills the table
from .table import decompositions

__all__ = ["decompositions"]
