"""What kind of thing each of PyTorch's functions does to the tensors that it is given."""

import enum
import functools
from typing import Any

from ..compat.dispatcher import FUNCTION_MODULES, OpOverload, schema_of
from ..frontend.capture.recording import role_of
from ..passes.tape import name_of


class Role(enum.Enum):
    QUESTION = "asks for a dtype, a size or the like"
    VIEW = "costs nothing, and has a gradient that costs nothing"
    MATMUL = "reads its tensors, and is no work for our kernels"
    WRITE = "changes its first tensor"
    EXPOSURE = "may change any of its tensors, or let other code do so"
    OPAQUE = "reads its tensors, in a way that no tape holds"
    CANDIDATE = "may be deferred"


_NAMES = {
    Role.VIEW: "view view_as reshape reshape_as transpose permute t squeeze unsqueeze flatten "
    "unflatten contiguous detach",
    Role.MATMUL: "linear matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv2d conv3d "
    "scaled_dot_product_attention grouped_mm _grouped_mm",
    Role.WRITE: "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ "
    "__imod__ __ipow__ __iand__ __ior__ __ixor__",
    Role.EXPOSURE: "data_ptr __dlpack__ numpy",
    Role.OPAQUE: "const_data_ptr storage untyped_storage record_stream __repr__ __format__ "
    "__deepcopy__ __reduce_ex__ empty_like new_empty",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


@functools.lru_cache(maxsize=4096)
def role(function: Any) -> Role:
    name, on_tapes = name_of(function), role_of(function)
    if on_tapes in ("kind", "layout"):
        return Role.QUESTION
    if isinstance(function, OpOverload):
        return Role.EXPOSURE if schema_of(function).is_mutable else Role.OPAQUE
    module = getattr(function, "__module__", None)
    if _ROLES.get(name) is Role.EXPOSURE or str(module).startswith("torch.distributed"):
        return Role.EXPOSURE
    if on_tapes not in ("op", "factory"):
        return Role.OPAQUE
    if name.endswith("_") and not name.endswith("__"):
        return Role.WRITE
    if module not in FUNCTION_MODULES or on_tapes == "factory":
        return Role.OPAQUE
    return _ROLES.get(name, Role.CANDIDATE)
