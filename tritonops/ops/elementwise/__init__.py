"""`elementwise`: a user's Triton function as an op."""
