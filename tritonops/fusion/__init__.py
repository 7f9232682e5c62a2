"""FX graphs of pointwise ops as single kernels."""
