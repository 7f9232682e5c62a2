"""From a program and one call's sizes to the fewest kernels."""
