"""The derivative of an op that PyTorch cannot differentiate for us."""

from collections.abc import Sequence

from torch import Tensor

from ..runtime.plan import Values


class GradientRule:
    saves_inputs = True  # or else `backward` is given a `TensorSpec` for each tensor
    fills_grads = True  # whether a result with no gradient is given zeros, in place of None

    def require(self, values: Values) -> None:
        """Raise if this call cannot be differentiated."""

    def backward(
        self, values: Values, options: Values, grads: Values, wanted: tuple[int, ...]
    ) -> Sequence[Tensor | None]:
        """The gradients of the `wanted` values. Autograd sums what was broadcast, and casts."""
        raise NotImplementedError

    def jvp(self, values: Values, options: Values, tangents: Values) -> Tensor | None:
        """The result's tangent, or None if the op has no forward-mode derivative."""
        return None
