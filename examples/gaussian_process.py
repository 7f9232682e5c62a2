"""Fit a Gaussian process's length scale and noise by maximum likelihood.

`fuse` and `diag_add` build the covariance matrix in one pass, and `batch_diag` reads the diagonal
of its Cholesky factor for the log-determinant.
"""

import torch

import tritonops


@tritonops.fuse
def covariance(x, log_length, log_noise):
    """One pass builds the matrix, scales it and adds to its diagonal."""
    kernel = torch.exp(-0.5 * ((x[:, None] - x) / log_length.exp()) ** 2)
    return tritonops.diag_add(kernel, (2 * log_noise).exp())


def negative_log_likelihood(x, y, log_length, log_noise):
    factor = torch.linalg.cholesky(covariance(x, log_length, log_noise))
    weights = torch.cholesky_solve(y[:, None], factor)[:, 0]
    return 0.5 * y @ weights + tritonops.batch_diag(factor).log().sum()


def main(device):
    x = torch.linspace(0, 6, 80, dtype=torch.float64, device=device)
    y = torch.sin(2 * x) + 0.1 * torch.randn_like(x)
    logs = x.new_zeros(2, requires_grad=True)
    optimiser = torch.optim.Adam([logs], lr=0.1)
    for _ in range(100):
        optimiser.zero_grad()
        negative_log_likelihood(x, y, *logs).backward()
        optimiser.step()
    length, noise = logs.exp().tolist()
    print(f"length scale {length:.2f}, noise {noise:.3f} (the data has 0.1)")
    assert 0.07 < noise < 0.13


if __name__ == "__main__":
    torch.manual_seed(0)
    main("cuda" if torch.cuda.is_available() else "cpu")
