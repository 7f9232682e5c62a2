"""Two pretend GPUs for a CUDA build of PyTorch. See docs/development.md.

PyTorch's allocators, streams, graphs and autograd threads and Triton's own driver and launcher are
the real ones. Below them, `cuda.cpp` keeps device memory on the host, `kernels` runs Triton's
kernels on the simulator, and `aten` has the CPU compute for ATen's.
"""

import os

IS_ACTIVE = "CUDA_STAND_IN" in os.environ
