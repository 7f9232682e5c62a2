"""A valid call of each pointwise op, made from its signature."""

import inspect

import torch

from tritonops import registry

NUMBERS = {"threshold": 1, "value": 2, "p": 2, "beta": 2, "lambd": 0.5, "min_val": 0, "max_val": 1}
NUMBERS |= {"negative_slope": 0.1, "alpha": 0.5, "scale": 1.5, "input_scale": 2.0}
NUMBERS |= {"is_result": False, "_self_is_result": False}


def arguments(name, dtype, device="cpu"):
    """Values lie between 0.6 and 0.9, or are small integers, which suits nearly every op."""

    def tensor(dtype):
        unit = torch.rand(24, dtype=torch.float64)
        is_inexact = dtype.is_floating_point or dtype.is_complex
        return (0.6 + 0.3 * unit if is_inexact else 4 * unit + 1).to(device, dtype)

    def argument(parameter):
        if parameter in ("mask", "condition"):
            return tensor(torch.float32) > 0.75
        if (name.rstrip("_"), parameter) == ("polygamma", "n"):
            return 2
        return NUMBERS[parameter] if parameter in NUMBERS else tensor(dtype)

    parameters = inspect.signature(registry.get(name)).parameters.values()
    args = [argument(p.name) for p in parameters if p.default is p.empty or p.name == "min"]
    if name == "log_sigmoid_backward":  # the CPU reads what its forward pass left in the buffer
        args[2] = args[1].abs().neg().exp() if dtype.is_floating_point else args[1]
    return args


def sample(name, dtype, device="cpu"):
    """The same in the float `dtype`, or in another where the op needs that to launch a kernel."""
    if name.startswith(("bitwise", "gcd", "lcm")):
        dtype = getattr(torch, f"int{8 * dtype.itemsize}")
    args = arguments(name, torch.complex64 if name == "conj_physical" else dtype, device)
    return [args[0] + 1, *args[1:]] if name in ("acosh", "special_zeta") else args
