"""Fit a Gaussian process with a fused covariance function and the diagonal ops."""

import torch

import tritonops
from tritonops import simulator

if torch.cuda.is_available():
    device, place = "cuda", torch.cuda.get_device_name()
else:
    simulator.install()
    device, place = "cpu", "the simulator (the compiled GPU kernels, run on the CPU)"


def covariance(a, b, log_length):
    distance = (a - b) / log_length.exp()
    return 1 / (1 + distance * distance)


def train(covariance, diag_add, batch_diag):
    """The negative log-likelihood at each of a few steps."""
    logs = torch.zeros(2, dtype=torch.float64, device=device, requires_grad=True)
    optimiser, losses = torch.optim.Adam([logs], lr=0.3), []
    for _ in range(6):
        noisy = diag_add(covariance(points[:, :, None], points[:, None, :], logs[0]), logs[1].exp())
        root = torch.linalg.cholesky(noisy)
        whitened = torch.linalg.solve_triangular(root, values[..., None], upper=False)
        loss = (whitened.square().sum() / 2 + batch_diag(root).log().sum()) / points.numel()
        optimiser.zero_grad(), loss.backward(), optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
points = torch.rand(4, 48, dtype=torch.float64, device=device)
values = torch.sin(6 * points) + 0.1 * torch.randn_like(points)
eye = torch.eye(48, dtype=torch.float64, device=device)

losses = train(tritonops.fuse(covariance), tritonops.diag_add, tritonops.batch_diag)
expected = train(covariance, lambda k, s: k + s * eye, lambda k: k.diagonal(0, -2, -1))
torch.testing.assert_close(losses, expected)
print(f"fuse, diag_add and batch_diag trained on {place}")
print("losses:", *(f"{value:.3f}" for value in losses))
print(f"largest difference from PyTorch: {(losses - expected).abs().max():.1e}")
