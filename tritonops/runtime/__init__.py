"""All that touches the insides of Triton and PyTorch: compiling, and replaying plans."""
