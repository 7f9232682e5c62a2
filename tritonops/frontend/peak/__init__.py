"""What holds the peak of a training step's memory: `measure`, then `timeline`, then `advice`."""
