"""Write the backward pass of a batched Hermitian eigendecomposition with `diag_fill_`.

The result is checked against the gradient that PyTorch computes for `torch.linalg.eigh`.
"""

import torch

import tritonops


def eigh_backward(values, vectors, grad_values, grad_vectors):
    inner = vectors.mH @ grad_vectors
    gaps = tritonops.diag_fill_(values[..., None, :] - values[..., :, None], 1)
    inner = tritonops.div(tritonops.sub(inner, inner.mH), 2 * gaps)
    return vectors @ tritonops.diag_fill_(inner, grad_values) @ vectors.mH


def main(device):
    matrices = torch.randn(5, 12, 12, dtype=torch.complex128, device=device)
    matrices = (matrices + matrices.mH).requires_grad_()
    values, vectors = torch.linalg.eigh(matrices)
    loss = (values**3).sum() + (vectors.abs() * torch.rand_like(vectors.real)).sum()
    *grads, expected = torch.autograd.grad(loss, [values, vectors, matrices])
    with torch.no_grad():
        torch.testing.assert_close(eigh_backward(values, vectors, *grads), expected)
    print("equal to PyTorch's gradient for all 5 matrices")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
