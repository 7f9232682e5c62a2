"""Which calls each kind of fused code defers, and how its graphs run."""
