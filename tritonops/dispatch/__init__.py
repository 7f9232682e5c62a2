"""Every op's way from its arguments to a plan, a gradient or PyTorch."""
