"""ATen's CUDA kernels, computed by its CPU kernels on the same memory. Graphs leave them out."""

import contextlib
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
# These launch nothing.
KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"}
KEPT |= {"_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"}
_libraries = {}


def _on_host(tensor, storages):
    storage = tensor.untyped_storage()
    extent = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    if extent not in storages:  # one for all its views, or overlaps would go unseen
        storages[extent] = torch._C._construct_storage_from_data_pointer(*extent)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(storages[extent], tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj()), torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _filled(target, source):
    if target.shape != source.shape:
        target.resize_(source.shape).as_strided_(source.shape, source.stride())
    _on_host(target, {}).copy_(source)
    return target


def _device(op, values):
    tensors = [v for v in values if isinstance(v, torch.Tensor) and (v.is_cuda or v.ndim)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or "index" not in op.name()}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    return devices.pop() if devices else next(v for v in values if isinstance(v, torch.device))


def _compute(op, /, *args, **kwargs):
    device, storages, originals = _device(op, tree_leaves((args, kwargs))), {}, {}
    outs = {a.name: kwargs[a.name] for a in op._schema.arguments if a.is_out}

    def to_host(value, is_out=False):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, torch.Tensor) or not value.is_cuda:
            return value
        alias = torch.empty(0, dtype=value.dtype, device="cpu") if is_out else None
        alias = _on_host(value, storages) if alias is None else alias
        originals[id(alias)] = value
        return alias

    def to_device(value):
        if id(value) in originals or not isinstance(value, torch.Tensor):
            return originals.get(id(value), value)
        new = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        return _filled(new, value)

    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        args = tree_map(to_host, args)
        kwargs = {
            k: tree_map(functools.partial(to_host, is_out=k in outs), v) for k, v in kwargs.items()
        }
        # A number that PyTorch wrapped arrives unwrapped, and needs the overload that takes one.
        kinds = zip(op._schema.arguments, args, strict=False)
        has_number = any(str(a.type) == "Tensor" and not torch.is_tensor(v) for a, v in kinds)
        results = (op.overloadpacket if has_number else op)(*args, **kwargs)
        for name, out in outs.items():
            tree_map(_filled, out, kwargs[name])
        return tree_map(to_device, results)


def _copy(target, source, non_blocking=False):
    if getattr(source, "device", target.device) == target.device:
        return _compute(aten.copy_.default, target, source)
    # One kernel serves all backends, so this is ATen's own code for a transfer.
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return aten.copy_.default.redispatch(keys, target, source, non_blocking)


def _widening_addmm(total, a, b, out_dtype, *, out, **factors):
    """Which the CPU lacks. It refuses what ATen's CUDA kernel refuses."""
    if a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise RuntimeError("gemm input type at::Half and output type float is not supported")
    assert a.dtype == b.dtype and out.dtype == out_dtype and total.dtype in (a.dtype, out_dtype)
    return _compute(aten.addmm.out, *(x.to(out_dtype) for x in (total, a, b)), out=out, **factors)


def _register(kernels):
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for op, kernel in kernels.items():
            library.impl(op, kernel, "CUDA", allow_override=True)
    return library


@contextlib.contextmanager
def own_copies():
    """Leave `copy_` to ATen alone inside a block, where it can make plain transfers only."""
    _libraries.pop("copy")._destroy()
    try:
        yield
    finally:
        _libraries["copy"] = _register({aten.copy_.default: _copy})


def install():
    kernels = {}
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        if namespace == "aten" and name not in KEPT:
            op = getattr(getattr(aten, name), overload or "default")
            if not op.is_view:
                kernels[op] = functools.partial(_compute, op)
    kernels[aten.addmm.dtype_out] = _widening_addmm
    _libraries.update(all=_register(kernels), copy=_register({aten.copy_.default: _copy}))
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
