"""A module's parameters in flat buffers."""

import torch
from torch import Tensor

from ...dispatch.builtin import builtin
from ...strides import TensorMeta, has_self_overlap, is_dense, overlaps, span
from .flat import as_flat, is_packed, pack, unpack


@builtin
def flatten_parameters(module: torch.nn.Module) -> list[Tensor]:
    """Move the parameters into one buffer for each device and dtype, and return the buffers.

    Each stays the same object, with the same values and, if it is dense, the same strides.
    If this raises, the module is unchanged.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"flatten_parameters: needs an nn.Module, got {type(module).__name__}")
    named = dict(module.named_parameters())
    owners = _owners(named, dict(module.named_buffers()))
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for name, parameter in named.items():
        if owners[name] == name:
            groups.setdefault((parameter.device, parameter.dtype), []).append(parameter)

    buffers, homes = [], dict[int, Tensor]()
    with torch.inference_mode(False), torch.no_grad():
        for group in groups.values():
            if is_packed(group, order="memory"):
                buffers.append(as_flat(group, order="memory"))
            else:
                buffers.append(pack(group, order="memory"))
                homes.update(
                    zip(map(id, group), unpack(buffers[-1], group, order="memory"), strict=True)
                )
        moves = [
            (
                parameter,
                home
                if owners[name] == name
                else home.as_strided(parameter.shape, parameter.stride()),
            )
            for name, parameter in named.items()
            if (home := homes.get(id(named[owners[name]]))) is not None
        ]
    for parameter, home in moves:  # all that can fail is done
        parameter.data = home
    return buffers


def _owners(
    parameters: dict[str, torch.nn.Parameter], buffers: dict[str, Tensor]
) -> dict[str, str]:
    """For each parameter, the first that has the same elements. Refuses any other sharing."""
    for name, parameter in parameters.items():
        if (
            type(parameter) is not torch.nn.Parameter
            or parameter.layout != torch.strided
            or parameter.is_inference()
        ):
            raise TypeError(
                f"flatten_parameters: {name} must be a plain, strided, initialised nn.Parameter"
            )
        if has_self_overlap(parameter.shape, parameter.stride()):
            raise RuntimeError(f"flatten_parameters: elements of {name} share memory")
    owners = {name: name for name in parameters}
    by_storage: dict[int, list[tuple[str, TensorMeta]]] = {}
    for name, tensor in {**parameters, **buffers}.items():
        if (
            tensor.layout == torch.strided
            and not torch.nn.parameter.is_lazy(tensor)
            and tensor.numel()
        ):
            by_storage.setdefault(id(tensor.untyped_storage()), []).append(
                (name, TensorMeta.of(tensor))
            )
    for sharers in by_storage.values():
        near: list[tuple[str, TensorMeta]] = []
        for name, meta in sorted(sharers, key=lambda sharer: _bytes(sharer[1])[0]):
            near = [other for other in near if _bytes(other[1])[1] > _bytes(meta)[0]]
            for other, theirs in near:
                if (name in parameters or other in parameters) and overlaps(meta, theirs):
                    if name in buffers or other in buffers or not _are_tied(meta, theirs):
                        raise RuntimeError(
                            f"flatten_parameters: {name} shares memory with {other}, "
                            "and moving them would part them"
                        )
                    owners[name] = owners[other]
            near.append((name, meta))
    return owners


def _bytes(meta: TensorMeta) -> tuple[int, int]:
    size = meta.dtype.itemsize
    return meta.offset * size, (meta.offset + span(meta.shape, meta.strides)) * size


def _are_tied(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether they are the same elements, as a weight and its transpose are."""
    are_dense = is_dense(a.shape, a.strides) and is_dense(b.shape, b.strides)
    return are_dense and a.dtype == b.dtype and _bytes(a) == _bytes(b)
