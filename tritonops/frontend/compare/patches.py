"""Stand-ins for PyTorch's functions, each for the length of a block."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...compat.autograd import backward_pass
from ...compat.modules import FUNCTION_NAMESPACES

Function = Callable[..., object]
_DROPOUTS = "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"


@contextlib.contextmanager
def _replaced(owner: object, name: str, function: Function) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original)


def intercepted(
    owner: object, name: str, handler: Function
) -> contextlib.AbstractContextManager[None]:
    """This thread's calls of a function go to `handler(original, ...)`.

    So do those in a backward pass, which on a GPU runs on a thread of autograd's.
    """
    original: Function = getattr(owner, name)
    process = os.getpid()  # a data loader's forked worker has this thread too
    thread = threading.get_ident()

    @functools.wraps(original)
    def stand_in(*args: object, **kwargs: object) -> object:
        if is_dynamo_compiling() or os.getpid() != process:
            return original(*args, **kwargs)
        is_in_backward = backward_pass() >= 0
        if threading.get_ident() != thread and not is_in_backward:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return _replaced(owner, name, stand_in)


def _keep_all(input: Tensor, p: float, train: bool) -> Tensor:
    return input


@contextlib.contextmanager
def dropout_off() -> Iterator[None]:
    """A function mode would miss a checkpoint's recomputation, and attention's own dropout."""
    with contextlib.ExitStack() as stack:
        for namespace in FUNCTION_NAMESPACES:
            for name in _DROPOUTS:
                stack.enter_context(_replaced(namespace, name, _keep_all))
                stack.enter_context(_replaced(namespace, f"{name}_", _keep_all))
        yield
