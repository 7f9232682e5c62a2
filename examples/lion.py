"""Write the Lion optimiser as a subclass of `tritonops.optim.Optimizer`.

The subclass has only the update rule. The base class runs that rule as a fused kernel, and adds
gradient clipping and bfloat16 rounding.
"""

import torch

import tritonops
from tritonops import simulator


class Lion(tritonops.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, **options):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay), **options)  # noqa: C408

    def state_names(self, group):
        return ["exp_avg"]

    def update(self, param, grad, state, group):
        lr, (beta1, beta2) = group["lr"], group["betas"]
        direction = (beta1 * state["exp_avg"] + (1 - beta1) * grad).sign()
        state["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * grad
        return param * (1 - lr * group["weight_decay"]) - lr * direction


def main(device):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(16, 4, device=device), torch.randn(64, 16, device=device)
    optimiser, losses = Lion(model.parameters(), 0.02), []
    for _ in range(30):
        optimiser.zero_grad()
        (loss := (model(x) - x[:, :4]).square().mean()).backward()
        optimiser.step(), losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        simulator.install()
    main("cuda" if torch.cuda.is_available() else "cpu")
