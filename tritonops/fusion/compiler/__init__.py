"""From tapes and ATen graphs to programs."""
