"""The switch that routes unchanged PyTorch code to our kernels."""
