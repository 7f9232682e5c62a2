"""From a user's function to a tape of its PyTorch calls."""
