"""From a region of ATen calls to Triton source: `passes`, `ir`, `schedule` and `codegen`."""
