"""From a graph and one call's sizes to kernels, and to a plan that launches them."""
