"""Lists of tensors as flat buffers."""

from . import flat, parameters  # noqa: F401
