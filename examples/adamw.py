"""AdamW as one function, and one launch for a whole model."""

import torch
import triton.language as tl

import tritonops
from tritonops import simulator


@tritonops.elementwise(outputs=3)
def adamw(p, grad, mean, square, step_size, decay, beta1, beta2, unbias, eps):
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    return p * decay - step_size * mean / (tl.sqrt(square) * unbias + eps), mean, square


@torch.no_grad()
def adamw_step(params, grads, means, squares, step, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01):
    step_size, unbias = lr / (1 - betas[0] ** step), (1 - betas[1] ** step) ** -0.5
    numbers = step_size, 1 - lr * weight_decay, *betas, unbias, 1e-8
    adamw.foreach(params, grads, means, squares, *numbers, out=(params, means, squares))


def main(device):
    params = [torch.randn(shape, device=device) for shape in [(30, 20), (20,), (4, 3, 3, 3), ()]]
    means, squares = ([torch.zeros_like(p) for p in params] for _ in range(2))
    expected = [p.clone() for p in params]
    reference = torch.optim.AdamW(expected)
    for step in range(1, 21):
        for p in expected:
            p.grad = torch.randn_like(p)
        adamw_step(params, [p.grad for p in expected], means, squares, step)
        reference.step()
    torch.testing.assert_close(params, expected)
    print("equal to torch.optim.AdamW after 20 steps")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        simulator.install()
    main("cuda" if torch.cuda.is_available() else "cpu")
