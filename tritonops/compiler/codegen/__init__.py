"""From a scheduled kernel to one flat Triton function."""
