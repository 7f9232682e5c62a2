"""What pickles name. No program needs to import this, and no name in it may ever go.

A pickled fused model, version 3, has in each module's `forward` a `fused_forward()` with the fields
`module`, `name`, `reason`, `vocabularies`, `tally`, `inner` and `is_chunked`. Its tally is a
`new_tally()`. Version 2 lacks `is_chunked`.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from .frontend.fuse import FusedOp
from .frontend.wrapper import Forward, fused_forward
from .ops.elementwise.decorator import ElementwiseOp
from .report import new_tally

__all__ = ["fused_forward", "new_tally"]
fused_forward.__module__ = new_tally.__module__ = __name__


class _ForwardOfVersion1(Forward):
    def __setstate__(self, fields: dict[str, object]) -> None:
        super().__setstate__(fields | {"tally": fields["ledger"]})


def _fused_op_of_version_1(function: Callable[..., object], *_: object) -> FusedOp:
    return FusedOp(function)


# The private names in pickles of version 1, and what each is now.
_VERSION_1: dict[str, dict[str, object]] = {
    "launcher.decorator": {"ElementwiseOp": ElementwiseOp},
    "user_ops.decorator": {"ElementwiseOp": ElementwiseOp},
    "fusion.fuse": {"FusedOp": _fused_op_of_version_1},
    "models.forward": {"Forward": _ForwardOfVersion1},
    "models.report": {"Ledger": new_tally},
}
for _path, _names in _VERSION_1.items():
    _name = f"{__package__}.{_path}"
    for _module in (_name.rpartition(".")[0], _name):
        sys.modules.setdefault(_module, ModuleType(_module))
    vars(sys.modules[_name]).update(_names)
