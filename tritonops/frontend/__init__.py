"""The ways in. Each only gets hold of PyTorch's calls, and hands them to the compiler."""
