"""From tapes and ATen graphs to programs, and from those to launches."""
