"""A region is some calls that share kernels. These trace it, plan it and run it."""
