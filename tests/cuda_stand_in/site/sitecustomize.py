"""Python imports this as it starts, so the stand-in reaches workers and subprocesses too."""

from tests.cuda_stand_in import aten, kernels

aten.install()
kernels.install()
