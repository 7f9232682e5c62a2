"""Every private name of PyTorch and Triton that the package uses, the simulator and C++ aside.

Each serves torch 2.11 to 2.14 and Triton 3.6 to 3.9, unless a comment says otherwise.
"""
