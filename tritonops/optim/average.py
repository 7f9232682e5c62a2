"""An exponential moving average of a model's weights."""

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from ..compiler.ir.promotion import is_narrow
from ..frontend.fuse import fuse
from . import shards


class EMA(AveragedModel):
    """PyTorch's `AveragedModel`, in one launch and with no wait for the device.

    Averages are float32 at least: in 16 bits, a step of a thousandth would round to nothing.
    """

    def __init__(
        self, model: nn.Module, decay: float = 0.999, *, use_buffers: bool = False
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMA: decay must be from 0 to 1, got {decay!r}")
        super().__init__(model, use_buffers=use_buffers)
        self.decay = decay
        if any(is_narrow(param.dtype) for param in model.parameters()):
            self.module.float()
        self.n_averaged = self.n_averaged.to(next(model.parameters(), self.n_averaged).device)

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        own, given = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        if [x.shape for x in own] != [x.shape for x in given]:
            raise ValueError("EMA: the model's tensors differ in number or shape from its own")
        count = len(own) if self.use_buffers else len([*model.parameters()])
        groups: dict[tuple[bool, torch.device], list[tuple[Tensor, Tensor]]] = {}
        for n, (average, x) in enumerate(zip(map(shards.local, own), given, strict=True)):
            is_averaged = n < count and average.is_floating_point()
            groups.setdefault((is_averaged, average.device), []).append((average, shards.local(x)))
        for (is_averaged, device), pairs in groups.items():
            averages, values = map(list, zip(*pairs, strict=True))
            if is_averaged:
                so_far = self.n_averaged.to(device)
                _moved.foreach(averages, values, so_far, float(self.decay), out=averages)
            else:
                _copied.foreach(values, out=averages)
        self.n_averaged += 1


_copied = fuse(torch.clone)


@fuse
def _moved(average: Tensor, value: Tensor, so_far: Tensor, decay: float) -> Tensor:
    return torch.where(so_far > 0, average + (value - average) * (1 - decay), value)
