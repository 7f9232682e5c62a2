"""Why a call has no plan."""

from dataclasses import dataclass

REFUSED = "arguments that PyTorch refuses"
NO_KERNEL = "no kernel of ours does that"


class Unsupported(Exception):
    """No kernel covers this call. The text is the reason."""


class NeedsDispatcher(Unsupported):
    """A kernel may cover this call, but autograd or autocast must see it first."""


class OffDevice(Unsupported):
    """The tensors are not where Triton's driver launches."""


class NeedsTracing(Unsupported):
    """The tensors are stand-ins, or a tracer must see the call."""


def require(condition: object, reason: str = REFUSED) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Refusal:
    """`Unsupported` without the traceback, which holds tensors."""

    kind: type[Unsupported]
    reason: str
