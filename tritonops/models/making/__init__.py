"""Making the calls that were put off: as fused ops, with their autograd nodes."""
