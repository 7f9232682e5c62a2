"""Log-determinants of a batch of covariance matrices, with the three core kernels."""

import torch

import tritonops
from tritonops import simulator

if torch.cuda.is_available():
    device, place = "cuda", torch.cuda.get_device_name()
else:
    simulator.install()
    device, place = "cpu", "the simulator (the compiled GPU kernels, run on the CPU)"


@tritonops.elementwise
def rational_quadratic(a, b, length):
    distance = (a - b) / length
    return 1 / (1 + distance * distance)


torch.manual_seed(0)
points = torch.rand(8, 96, dtype=torch.float64, device=device)
rows, cols = points[:, :, None], points[:, None, :]

covariance = rational_quadratic(rows, cols, 0.3)
jittered = tritonops.diag_fill(covariance, 1.01)
log_det = 2 * tritonops.batch_diag(torch.linalg.cholesky(jittered)).log().sum(-1)

jitter = 0.01 * torch.eye(96, dtype=torch.float64, device=device)
expected = torch.logdet(1 / (1 + ((rows - cols) / 0.3) ** 2) + jitter)
torch.testing.assert_close(log_det, expected)
print(f"elementwise, diag_fill and batch_diag ran on {place}")
print("log-determinants:", *(f"{value:.2f}" for value in log_det))
print(f"largest difference from PyTorch: {(log_det - expected).abs().max():.1e}")
