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
    incomplete,
    joins,
    logic,
    packing,
    polynomials,
    powers,
    quick,
    series,
    special,
    trigonometry,
)
