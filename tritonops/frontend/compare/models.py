"""The models and optimisers that a run has come across, and names for their parts."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..peak.measure import main_device


class KnownModels:
    def __init__(self) -> None:
        self.models = nn.ModuleList()
        self.optimizers: list[Optimizer] = []
        self._names: dict[nn.Module, str] = {}

    def add(self, model: nn.Module) -> None:
        """The first model's modules keep their own names. A later model's get its class's."""
        prefix = f"{type(model).__name__}#{len(self.models) + 1}" if self.models else ""
        self.models.append(model)
        for name, module in model.named_modules(prefix=prefix):
            self._names.setdefault(module, name)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(module)

    @property
    def device(self) -> torch.device:
        if not self.models:
            return next((x.device for _, x in self.parameters()), torch.get_default_device())
        return main_device(self.models)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each once, with those that only an optimiser has."""
        names: dict[Tensor, str] = {}
        for module, prefix in self._names.items():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                names.setdefault(parameter, name)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    names.setdefault(parameter, f"parameter {len(names) + 1}")
        return ((name, parameter) for parameter, name in names.items())
