"""The only code that touches Triton's driver and compiler."""
