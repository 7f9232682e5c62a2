"""Making the calls that were deferred: as fused ops, with their autograd nodes."""
