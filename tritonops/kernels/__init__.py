"""The Triton sources."""
