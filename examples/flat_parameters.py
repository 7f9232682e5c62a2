"""Train models whose parameters `flatten_parameters` has moved into one flat buffer.

The first example trains an LSTM with PyTorch's Adam. The second takes an SGD step on a
channels-last model as a single update of the buffer.
"""

import copy

import torch
from torch import nn

import tritonops


def train_lstm(device):
    lstm, wave = nn.LSTM(1, 8, device=device), torch.arange(30.0, device=device).sin()[:, None]
    tritonops.flatten_parameters(lstm)
    optimiser, losses = torch.optim.Adam(lstm.parameters(), 0.05), []
    for _ in range(40):
        optimiser.zero_grad()
        loss = (lstm(wave[:-1])[0].sum(-1, keepdim=True) - wave[1:]).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"LSTM loss: {losses[0]:.3f} to {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 10 and tritonops.is_packed(lstm.parameters())


def flat_sgd_step(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    model.to(device, torch.float64, memory_format=torch.channels_last)
    reference, images = copy.deepcopy(model), torch.randn(2, 3, 9, 9).to(device, torch.float64)
    (weights,) = tritonops.flatten_parameters(model)
    for each in (model, reference):
        each(images).square().mean().backward()

    # Autograd gives each gradient its parameter's strides, so both buffers have one order.
    weights -= 0.1 * tritonops.pack([p.grad for p in model.parameters()], order="memory")

    torch.optim.SGD(reference.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    print(f"one update of {len(weights)} weights equals torch.optim.SGD")


def main(device):
    train_lstm(device)
    flat_sgd_step(device)


if __name__ == "__main__":
    torch.manual_seed(0)
    main("cuda" if torch.cuda.is_available() else "cpu")
