"""From PyTorch's calls to a graph of the IR."""
