"""The built-in ops, a file or folder for each family. Importing one registers its ops."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    comparisons,
    copies,
    diagonal,
    division,
    floats,
    foreach,
    joins,
    logic,
    packing,
    polynomials,
    powers,
    series,
    special,
    trigonometry,
)
