"""The front door: every op's way from its arguments to a plan, a gradient or PyTorch."""
