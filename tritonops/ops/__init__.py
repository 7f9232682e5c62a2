"""PyTorch's pointwise ops, one file a family. Importing a file registers its ops."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    comparisons,
    copies,
    division,
    floats,
    foreach,
    joins,
    logic,
    polynomials,
    powers,
    series,
    special,
    trigonometry,
)
