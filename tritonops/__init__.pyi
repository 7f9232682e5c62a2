# Made by `make docs`, from the registry.
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import fused as fused
from . import optim as optim
from . import registry as registry
from . import simulator as simulator
from . import stored as stored
from . import strides as strides
from .capture.safety.thread_state import fuse_under as fuse_under
from .frontend.backend_report import backend_report as backend_report
from .frontend.compare.comparison import Comparison as Comparison
from .frontend.compare.in_process import compare as compare
from .frontend.engine import Engine as Engine
from .frontend.fuse import fuse as fuse
from .frontend.fuse_model import fuse_model as fuse_model
from .frontend.fusing import fusing as fusing
from .frontend.pause import paused as paused
from .frontend.switch import disable as disable
from .frontend.switch import enable as enable
from .frontend.switch import enabled as enabled
from .ops.copies import clone as clone
from .ops.copies import contiguous as contiguous
from .ops.copies import copy_ as copy_
from .ops.copies import fill_ as fill_
from .ops.copies import positive as positive
from .ops.copies import to as to
from .ops.diagonal.ops import band_part as band_part
from .ops.diagonal.ops import batch_diag as batch_diag
from .ops.diagonal.ops import diag_add as diag_add
from .ops.diagonal.ops import diag_add_ as diag_add_
from .ops.diagonal.ops import diag_fill as diag_fill
from .ops.diagonal.ops import diag_fill_ as diag_fill_
from .ops.diagonal.ops import diag_fill_band as diag_fill_band
from .ops.diagonal.ops import trace as trace
from .ops.diagonal.torch_ops import diag as diag
from .ops.diagonal.torch_ops import diag_embed as diag_embed
from .ops.diagonal.torch_ops import diagonal_copy as diagonal_copy
from .ops.diagonal.torch_ops import diagonal_scatter as diagonal_scatter
from .ops.diagonal.torch_ops import eye as eye
from .ops.diagonal.torch_ops import fill_diagonal_ as fill_diagonal_
from .ops.diagonal.torch_ops import tril as tril
from .ops.diagonal.torch_ops import tril_ as tril_
from .ops.diagonal.torch_ops import triu as triu
from .ops.diagonal.torch_ops import triu_ as triu_
from .ops.diagonal.triangles import tril_embed as tril_embed
from .ops.diagonal.triangles import tril_pack as tril_pack
from .ops.diagonal.triangles import triu_embed as triu_embed
from .ops.diagonal.triangles import triu_pack as triu_pack
from .ops.elementwise.decorator import elementwise as elementwise
from .ops.joins import cat as cat
from .ops.joins import stack as stack
from .ops.packing.flat import as_flat as as_flat
from .ops.packing.flat import is_packed as is_packed
from .ops.packing.flat import pack as pack
from .ops.packing.flat import total_numel as total_numel
from .ops.packing.flat import unpack as unpack
from .ops.packing.flat import unpack_into as unpack_into
from .ops.packing.parameters import flatten_parameters as flatten_parameters
from .report import Report as Report

__version__: str
__all__ = ['Comparison', 'Engine', 'Report', 'abs', 'abs_', 'absolute', 'absolute_', 'acos', 'acos_', 'acosh',
    'acosh_', 'add', 'add_', 'addcdiv', 'addcdiv_', 'addcmul', 'addcmul_', 'angle', 'arccos',
    'arccos_', 'arccosh', 'arccosh_', 'arcsin', 'arcsin_', 'arcsinh', 'arcsinh_', 'arctan',
    'arctan2', 'arctan2_', 'arctan_', 'arctanh', 'arctanh_', 'as_flat', 'asin', 'asin_', 'asinh',
    'asinh_', 'atan', 'atan2', 'atan2_', 'atan_', 'atanh', 'atanh_', 'backend_report', 'band_part',
    'batch_diag', 'bitwise_and', 'bitwise_and_', 'bitwise_left_shift', 'bitwise_left_shift_',
    'bitwise_not', 'bitwise_not_', 'bitwise_or', 'bitwise_or_', 'bitwise_right_shift',
    'bitwise_right_shift_', 'bitwise_xor', 'bitwise_xor_', 'cat', 'ceil', 'ceil_', 'celu', 'celu_',
    'clamp', 'clamp_', 'clamp_max', 'clamp_max_', 'clamp_min', 'clamp_min_', 'clip', 'clip_',
    'clone', 'compare', 'conj_physical', 'conj_physical_', 'contiguous', 'copy_', 'copysign',
    'copysign_', 'cos', 'cos_', 'cosh', 'cosh_', 'deg2rad', 'deg2rad_', 'diag', 'diag_add',
    'diag_add_', 'diag_embed', 'diag_fill', 'diag_fill_', 'diag_fill_band', 'diagonal_copy',
    'diagonal_scatter', 'digamma', 'digamma_', 'disable', 'div', 'div_', 'divide', 'divide_',
    'elementwise', 'elu', 'elu_', 'elu_backward', 'enable', 'enabled', 'eq', 'eq_', 'erf', 'erf_',
    'erfc', 'erfc_', 'erfinv', 'erfinv_', 'exp', 'exp2', 'exp2_', 'exp_', 'expm1', 'expm1_', 'eye',
    'fill_', 'fill_diagonal_', 'fix', 'fix_', 'flatten_parameters', 'float_power', 'float_power_',
    'floor', 'floor_', 'floor_divide', 'floor_divide_', 'fmax', 'fmin', 'fmod', 'fmod_', 'frac',
    'frac_', 'frexp', 'fuse', 'fuse_model', 'fuse_under', 'fused', 'fusing', 'gcd', 'gcd_', 'ge',
    'ge_', 'gelu', 'gelu_', 'gelu_backward', 'greater', 'greater_', 'greater_equal',
    'greater_equal_', 'gt', 'gt_', 'hardshrink', 'hardshrink_backward', 'hardsigmoid',
    'hardsigmoid_', 'hardsigmoid_backward', 'hardswish', 'hardswish_', 'hardswish_backward',
    'hardtanh', 'hardtanh_', 'hardtanh_backward', 'heaviside', 'heaviside_', 'hypot', 'hypot_',
    'i0', 'i0_', 'igamma', 'igamma_', 'igammac', 'igammac_', 'is_packed', 'isfinite', 'isinf',
    'isnan', 'isneginf', 'isposinf', 'lcm', 'lcm_', 'ldexp', 'ldexp_', 'le', 'le_', 'leaky_relu',
    'leaky_relu_', 'leaky_relu_backward', 'lerp', 'lerp_', 'less', 'less_', 'less_equal',
    'less_equal_', 'lgamma', 'lgamma_', 'log', 'log10', 'log10_', 'log1p', 'log1p_', 'log2',
    'log2_', 'log_', 'log_sigmoid', 'log_sigmoid_backward', 'logaddexp', 'logaddexp2',
    'logical_and', 'logical_and_', 'logical_not', 'logical_not_', 'logical_or', 'logical_or_',
    'logical_xor', 'logical_xor_', 'logit', 'logit_', 'logit_backward', 'logsigmoid', 'lt', 'lt_',
    'masked_fill', 'masked_fill_', 'max', 'maximum', 'min', 'minimum', 'mish', 'mish_',
    'mish_backward', 'mul', 'mul_', 'multiply', 'multiply_', 'mvlgamma', 'mvlgamma_', 'nan_to_num',
    'nan_to_num_', 'native_dropout_backward', 'ne', 'ne_', 'neg', 'neg_', 'negative', 'negative_',
    'nextafter', 'nextafter_', 'not_equal', 'not_equal_', 'optim', 'pack', 'paused', 'polygamma',
    'polygamma_', 'positive', 'pow', 'pow_', 'rad2deg', 'rad2deg_', 'reciprocal', 'reciprocal_',
    'registry', 'relu', 'relu6', 'relu6_', 'relu_', 'remainder', 'remainder_', 'round', 'round_',
    'rsqrt', 'rsqrt_', 'rsub', 'selu', 'selu_', 'sgn', 'sgn_', 'sigmoid', 'sigmoid_',
    'sigmoid_backward', 'sign', 'sign_', 'signbit', 'silu', 'silu_', 'silu_backward', 'simulator',
    'sin', 'sin_', 'sinc', 'sinc_', 'sinh', 'sinh_', 'softplus', 'softplus_backward', 'softshrink',
    'softshrink_backward', 'special_airy_ai', 'special_bessel_j0', 'special_bessel_j1',
    'special_bessel_y0', 'special_bessel_y1', 'special_chebyshev_polynomial_t',
    'special_chebyshev_polynomial_u', 'special_chebyshev_polynomial_v',
    'special_chebyshev_polynomial_w', 'special_entr', 'special_erfcx',
    'special_hermite_polynomial_h', 'special_hermite_polynomial_he', 'special_i0e', 'special_i1',
    'special_i1e', 'special_laguerre_polynomial_l', 'special_legendre_polynomial_p',
    'special_log_ndtr', 'special_modified_bessel_i0', 'special_modified_bessel_i1',
    'special_modified_bessel_k0', 'special_modified_bessel_k1', 'special_ndtri',
    'special_scaled_modified_bessel_k0', 'special_scaled_modified_bessel_k1',
    'special_shifted_chebyshev_polynomial_t', 'special_shifted_chebyshev_polynomial_u',
    'special_shifted_chebyshev_polynomial_v', 'special_shifted_chebyshev_polynomial_w',
    'special_spherical_bessel_j0', 'special_xlog1py', 'special_zeta', 'sqrt', 'sqrt_', 'square',
    'square_', 'stack', 'stored', 'strides', 'sub', 'sub_', 'subtract', 'subtract_', 'tan', 'tan_',
    'tanh', 'tanh_', 'tanh_backward', 'threshold', 'threshold_', 'threshold_backward', 'to',
    'total_numel', 'trace', 'tril', 'tril_', 'tril_embed', 'tril_pack', 'triu', 'triu_',
    'triu_embed', 'triu_pack', 'true_divide', 'true_divide_', 'trunc', 'trunc_', 'unpack',
    'unpack_into', 'where', 'xlogy', 'xlogy_']

class _Pointwise:
    def foreach(self, *args: Any, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike."""

class _abs(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `abs`, in one launch for any layout."""
abs: _abs
class _abs_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `abs_`, in one launch for any layout."""
abs_: _abs_
class _absolute(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `absolute`, in one launch for any layout."""
absolute: _absolute
class _absolute_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `absolute_`, in one launch for any layout."""
absolute_: _absolute_
class _acos(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `acos`, in one launch for any layout."""
acos: _acos
class _acos_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `acos_`, in one launch for any layout."""
acos_: _acos_
class _acosh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `acosh`, in one launch for any layout."""
acosh: _acosh
class _acosh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `acosh_`, in one launch for any layout."""
acosh_: _acosh_
class _add(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `add`, in one launch for any layout."""
add: _add
class _add_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1) -> Tensor:
        """As PyTorch's `add_`, in one launch for any layout."""
add_: _add_
class _addcdiv(_Pointwise):
    def __call__(self, input: Tensor | complex, tensor1: Tensor | complex, tensor2: Tensor | complex, *, value: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `addcdiv`, in one launch for any layout."""
addcdiv: _addcdiv
class _addcdiv_(_Pointwise):
    def __call__(self, input: Tensor | complex, tensor1: Tensor | complex, tensor2: Tensor | complex, *, value: Tensor | complex = 1) -> Tensor:
        """As PyTorch's `addcdiv_`, in one launch for any layout."""
addcdiv_: _addcdiv_
class _addcmul(_Pointwise):
    def __call__(self, input: Tensor | complex, tensor1: Tensor | complex, tensor2: Tensor | complex, *, value: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `addcmul`, in one launch for any layout."""
addcmul: _addcmul
class _addcmul_(_Pointwise):
    def __call__(self, input: Tensor | complex, tensor1: Tensor | complex, tensor2: Tensor | complex, *, value: Tensor | complex = 1) -> Tensor:
        """As PyTorch's `addcmul_`, in one launch for any layout."""
addcmul_: _addcmul_
class _angle(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `angle`, in one launch for any layout."""
angle: _angle
class _arccos(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arccos`, in one launch for any layout."""
arccos: _arccos
class _arccos_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arccos_`, in one launch for any layout."""
arccos_: _arccos_
class _arccosh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arccosh`, in one launch for any layout."""
arccosh: _arccosh
class _arccosh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arccosh_`, in one launch for any layout."""
arccosh_: _arccosh_
class _arcsin(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arcsin`, in one launch for any layout."""
arcsin: _arcsin
class _arcsin_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arcsin_`, in one launch for any layout."""
arcsin_: _arcsin_
class _arcsinh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arcsinh`, in one launch for any layout."""
arcsinh: _arcsinh
class _arcsinh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arcsinh_`, in one launch for any layout."""
arcsinh_: _arcsinh_
class _arctan(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arctan`, in one launch for any layout."""
arctan: _arctan
class _arctan2(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arctan2`, in one launch for any layout."""
arctan2: _arctan2
class _arctan2_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `arctan2_`, in one launch for any layout."""
arctan2_: _arctan2_
class _arctan_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arctan_`, in one launch for any layout."""
arctan_: _arctan_
class _arctanh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `arctanh`, in one launch for any layout."""
arctanh: _arctanh
class _arctanh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `arctanh_`, in one launch for any layout."""
arctanh_: _arctanh_
class _asin(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `asin`, in one launch for any layout."""
asin: _asin
class _asin_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `asin_`, in one launch for any layout."""
asin_: _asin_
class _asinh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `asinh`, in one launch for any layout."""
asinh: _asinh
class _asinh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `asinh_`, in one launch for any layout."""
asinh_: _asinh_
class _atan(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `atan`, in one launch for any layout."""
atan: _atan
class _atan2(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `atan2`, in one launch for any layout."""
atan2: _atan2
class _atan2_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `atan2_`, in one launch for any layout."""
atan2_: _atan2_
class _atan_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `atan_`, in one launch for any layout."""
atan_: _atan_
class _atanh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `atanh`, in one launch for any layout."""
atanh: _atanh
class _atanh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `atanh_`, in one launch for any layout."""
atanh_: _atanh_
class _bitwise_and(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_and`, in one launch for any layout."""
bitwise_and: _bitwise_and
class _bitwise_and_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_and_`, in one launch for any layout."""
bitwise_and_: _bitwise_and_
class _bitwise_left_shift(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_left_shift`, in one launch for any layout."""
bitwise_left_shift: _bitwise_left_shift
class _bitwise_left_shift_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_left_shift_`, in one launch for any layout."""
bitwise_left_shift_: _bitwise_left_shift_
class _bitwise_not(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_not`, in one launch for any layout."""
bitwise_not: _bitwise_not
class _bitwise_not_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_not_`, in one launch for any layout."""
bitwise_not_: _bitwise_not_
class _bitwise_or(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_or`, in one launch for any layout."""
bitwise_or: _bitwise_or
class _bitwise_or_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_or_`, in one launch for any layout."""
bitwise_or_: _bitwise_or_
class _bitwise_right_shift(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_right_shift`, in one launch for any layout."""
bitwise_right_shift: _bitwise_right_shift
class _bitwise_right_shift_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_right_shift_`, in one launch for any layout."""
bitwise_right_shift_: _bitwise_right_shift_
class _bitwise_xor(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `bitwise_xor`, in one launch for any layout."""
bitwise_xor: _bitwise_xor
class _bitwise_xor_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `bitwise_xor_`, in one launch for any layout."""
bitwise_xor_: _bitwise_xor_
class _ceil(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `ceil`, in one launch for any layout."""
ceil: _ceil
class _ceil_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `ceil_`, in one launch for any layout."""
ceil_: _ceil_
class _celu(_Pointwise):
    def __call__(self, input: Tensor | complex, alpha: Tensor | complex = 1.0, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `celu`, in one launch for any layout."""
celu: _celu
class _celu_(_Pointwise):
    def __call__(self, input: Tensor | complex, alpha: Tensor | complex = 1.0) -> Tensor:
        """As PyTorch's `celu_`, in one launch for any layout."""
celu_: _celu_
class _clamp(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex | None = None, max: Tensor | complex | None = None, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `clamp`, in one launch for any layout."""
clamp: _clamp
class _clamp_(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex | None = None, max: Tensor | complex | None = None) -> Tensor:
        """As PyTorch's `clamp_`, in one launch for any layout."""
clamp_: _clamp_
class _clamp_max(_Pointwise):
    def __call__(self, input: Tensor | complex, max: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `clamp_max`, in one launch for any layout."""
clamp_max: _clamp_max
class _clamp_max_(_Pointwise):
    def __call__(self, input: Tensor | complex, max: Tensor | complex) -> Tensor:
        """As PyTorch's `clamp_max_`, in one launch for any layout."""
clamp_max_: _clamp_max_
class _clamp_min(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `clamp_min`, in one launch for any layout."""
clamp_min: _clamp_min
class _clamp_min_(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex) -> Tensor:
        """As PyTorch's `clamp_min_`, in one launch for any layout."""
clamp_min_: _clamp_min_
class _clip(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex | None = None, max: Tensor | complex | None = None, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `clip`, in one launch for any layout."""
clip: _clip
class _clip_(_Pointwise):
    def __call__(self, input: Tensor | complex, min: Tensor | complex | None = None, max: Tensor | complex | None = None) -> Tensor:
        """As PyTorch's `clip_`, in one launch for any layout."""
clip_: _clip_
class _conj_physical(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `conj_physical`, in one launch for any layout."""
conj_physical: _conj_physical
class _conj_physical_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `conj_physical_`, in one launch for any layout."""
conj_physical_: _conj_physical_
class _copysign(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `copysign`, in one launch for any layout."""
copysign: _copysign
class _copysign_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `copysign_`, in one launch for any layout."""
copysign_: _copysign_
class _cos(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `cos`, in one launch for any layout."""
cos: _cos
class _cos_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `cos_`, in one launch for any layout."""
cos_: _cos_
class _cosh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `cosh`, in one launch for any layout."""
cosh: _cosh
class _cosh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `cosh_`, in one launch for any layout."""
cosh_: _cosh_
class _deg2rad(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `deg2rad`, in one launch for any layout."""
deg2rad: _deg2rad
class _deg2rad_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `deg2rad_`, in one launch for any layout."""
deg2rad_: _deg2rad_
class _digamma(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `digamma`, in one launch for any layout."""
digamma: _digamma
class _digamma_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `digamma_`, in one launch for any layout."""
digamma_: _digamma_
class _div(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `div`, in one launch for any layout."""
div: _div
class _div_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None) -> Tensor:
        """As PyTorch's `div_`, in one launch for any layout."""
div_: _div_
class _divide(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `divide`, in one launch for any layout."""
divide: _divide
class _divide_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None) -> Tensor:
        """As PyTorch's `divide_`, in one launch for any layout."""
divide_: _divide_
class _elu(_Pointwise):
    def __call__(self, input: Tensor | complex, alpha: Tensor | complex = 1.0, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `elu`, in one launch for any layout."""
elu: _elu
class _elu_(_Pointwise):
    def __call__(self, input: Tensor | complex, alpha: Tensor | complex = 1.0, scale: Tensor | complex = 1.0, input_scale: Tensor | complex = 1.0) -> Tensor:
        """As PyTorch's `elu_`, in one launch for any layout."""
elu_: _elu_
class _elu_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, alpha: Tensor | complex, scale: Tensor | complex, input_scale: Tensor | complex, is_result: Tensor | complex, self_or_result: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `elu_backward`, in one launch for any layout."""
elu_backward: _elu_backward
class _eq(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `eq`, in one launch for any layout."""
eq: _eq
class _eq_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `eq_`, in one launch for any layout."""
eq_: _eq_
class _erf(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `erf`, in one launch for any layout."""
erf: _erf
class _erf_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `erf_`, in one launch for any layout."""
erf_: _erf_
class _erfc(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `erfc`, in one launch for any layout."""
erfc: _erfc
class _erfc_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `erfc_`, in one launch for any layout."""
erfc_: _erfc_
class _erfinv(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `erfinv`, in one launch for any layout."""
erfinv: _erfinv
class _erfinv_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `erfinv_`, in one launch for any layout."""
erfinv_: _erfinv_
class _exp(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `exp`, in one launch for any layout."""
exp: _exp
class _exp2(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `exp2`, in one launch for any layout."""
exp2: _exp2
class _exp2_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `exp2_`, in one launch for any layout."""
exp2_: _exp2_
class _exp_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `exp_`, in one launch for any layout."""
exp_: _exp_
class _expm1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `expm1`, in one launch for any layout."""
expm1: _expm1
class _expm1_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `expm1_`, in one launch for any layout."""
expm1_: _expm1_
class _fix(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `fix`, in one launch for any layout."""
fix: _fix
class _fix_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `fix_`, in one launch for any layout."""
fix_: _fix_
class _float_power(_Pointwise):
    def __call__(self, input: Tensor | complex, exponent: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `float_power`, in one launch for any layout."""
float_power: _float_power
class _float_power_(_Pointwise):
    def __call__(self, input: Tensor | complex, exponent: Tensor | complex) -> Tensor:
        """As PyTorch's `float_power_`, in one launch for any layout."""
float_power_: _float_power_
class _floor(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `floor`, in one launch for any layout."""
floor: _floor
class _floor_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `floor_`, in one launch for any layout."""
floor_: _floor_
class _floor_divide(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `floor_divide`, in one launch for any layout."""
floor_divide: _floor_divide
class _floor_divide_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `floor_divide_`, in one launch for any layout."""
floor_divide_: _floor_divide_
class _fmax(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `fmax`, in one launch for any layout."""
fmax: _fmax
class _fmin(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `fmin`, in one launch for any layout."""
fmin: _fmin
class _fmod(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `fmod`, in one launch for any layout."""
fmod: _fmod
class _fmod_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `fmod_`, in one launch for any layout."""
fmod_: _fmod_
class _frac(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `frac`, in one launch for any layout."""
frac: _frac
class _frac_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `frac_`, in one launch for any layout."""
frac_: _frac_
class _frexp(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """As PyTorch's `frexp`, in one launch for any layout."""
frexp: _frexp
class _gcd(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `gcd`, in one launch for any layout."""
gcd: _gcd
class _gcd_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `gcd_`, in one launch for any layout."""
gcd_: _gcd_
class _ge(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `ge`, in one launch for any layout."""
ge: _ge
class _ge_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `ge_`, in one launch for any layout."""
ge_: _ge_
class _gelu(_Pointwise):
    def __call__(self, input: Tensor | complex, *, approximate: str | None = 'none', out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `gelu`, in one launch for any layout."""
gelu: _gelu
class _gelu_(_Pointwise):
    def __call__(self, input: Tensor | complex, *, approximate: str | None = 'none') -> Tensor:
        """As PyTorch's `gelu_`, in one launch for any layout."""
gelu_: _gelu_
class _gelu_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, *, approximate: str | None = 'none', out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `gelu_backward`, in one launch for any layout."""
gelu_backward: _gelu_backward
class _greater(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `greater`, in one launch for any layout."""
greater: _greater
class _greater_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `greater_`, in one launch for any layout."""
greater_: _greater_
class _greater_equal(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `greater_equal`, in one launch for any layout."""
greater_equal: _greater_equal
class _greater_equal_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `greater_equal_`, in one launch for any layout."""
greater_equal_: _greater_equal_
class _gt(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `gt`, in one launch for any layout."""
gt: _gt
class _gt_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `gt_`, in one launch for any layout."""
gt_: _gt_
class _hardshrink(_Pointwise):
    def __call__(self, input: Tensor | complex, lambd: Tensor | complex = 0.5, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardshrink`, in one launch for any layout."""
hardshrink: _hardshrink
class _hardshrink_backward(_Pointwise):
    def __call__(self, grad_out: Tensor | complex, input: Tensor | complex, lambd: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardshrink_backward`, in one launch for any layout."""
hardshrink_backward: _hardshrink_backward
class _hardsigmoid(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardsigmoid`, in one launch for any layout."""
hardsigmoid: _hardsigmoid
class _hardsigmoid_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `hardsigmoid_`, in one launch for any layout."""
hardsigmoid_: _hardsigmoid_
class _hardsigmoid_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardsigmoid_backward`, in one launch for any layout."""
hardsigmoid_backward: _hardsigmoid_backward
class _hardswish(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardswish`, in one launch for any layout."""
hardswish: _hardswish
class _hardswish_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `hardswish_`, in one launch for any layout."""
hardswish_: _hardswish_
class _hardswish_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardswish_backward`, in one launch for any layout."""
hardswish_backward: _hardswish_backward
class _hardtanh(_Pointwise):
    def __call__(self, input: Tensor | complex, min_val: Tensor | complex = -1.0, max_val: Tensor | complex = 1.0, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardtanh`, in one launch for any layout."""
hardtanh: _hardtanh
class _hardtanh_(_Pointwise):
    def __call__(self, input: Tensor | complex, min_val: Tensor | complex = -1.0, max_val: Tensor | complex = 1.0) -> Tensor:
        """As PyTorch's `hardtanh_`, in one launch for any layout."""
hardtanh_: _hardtanh_
class _hardtanh_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, min_val: Tensor | complex, max_val: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hardtanh_backward`, in one launch for any layout."""
hardtanh_backward: _hardtanh_backward
class _heaviside(_Pointwise):
    def __call__(self, input: Tensor | complex, values: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `heaviside`, in one launch for any layout."""
heaviside: _heaviside
class _heaviside_(_Pointwise):
    def __call__(self, input: Tensor | complex, values: Tensor | complex) -> Tensor:
        """As PyTorch's `heaviside_`, in one launch for any layout."""
heaviside_: _heaviside_
class _hypot(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `hypot`, in one launch for any layout."""
hypot: _hypot
class _hypot_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `hypot_`, in one launch for any layout."""
hypot_: _hypot_
class _i0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `i0`, in one launch for any layout."""
i0: _i0
class _i0_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `i0_`, in one launch for any layout."""
i0_: _i0_
class _igamma(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `igamma`, in one launch for any layout."""
igamma: _igamma
class _igamma_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `igamma_`, in one launch for any layout."""
igamma_: _igamma_
class _igammac(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `igammac`, in one launch for any layout."""
igammac: _igammac
class _igammac_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `igammac_`, in one launch for any layout."""
igammac_: _igammac_
class _isfinite(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `isfinite`, in one launch for any layout."""
isfinite: _isfinite
class _isinf(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `isinf`, in one launch for any layout."""
isinf: _isinf
class _isnan(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `isnan`, in one launch for any layout."""
isnan: _isnan
class _isneginf(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `isneginf`, in one launch for any layout."""
isneginf: _isneginf
class _isposinf(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `isposinf`, in one launch for any layout."""
isposinf: _isposinf
class _lcm(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `lcm`, in one launch for any layout."""
lcm: _lcm
class _lcm_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `lcm_`, in one launch for any layout."""
lcm_: _lcm_
class _ldexp(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `ldexp`, in one launch for any layout."""
ldexp: _ldexp
class _ldexp_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `ldexp_`, in one launch for any layout."""
ldexp_: _ldexp_
class _le(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `le`, in one launch for any layout."""
le: _le
class _le_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `le_`, in one launch for any layout."""
le_: _le_
class _leaky_relu(_Pointwise):
    def __call__(self, input: Tensor | complex, negative_slope: Tensor | complex = 0.01, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `leaky_relu`, in one launch for any layout."""
leaky_relu: _leaky_relu
class _leaky_relu_(_Pointwise):
    def __call__(self, input: Tensor | complex, negative_slope: Tensor | complex = 0.01) -> Tensor:
        """As PyTorch's `leaky_relu_`, in one launch for any layout."""
leaky_relu_: _leaky_relu_
class _leaky_relu_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, negative_slope: Tensor | complex, _self_is_result: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `leaky_relu_backward`, in one launch for any layout."""
leaky_relu_backward: _leaky_relu_backward
class _lerp(_Pointwise):
    def __call__(self, input: Tensor | complex, end: Tensor | complex, weight: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `lerp`, in one launch for any layout."""
lerp: _lerp
class _lerp_(_Pointwise):
    def __call__(self, input: Tensor | complex, end: Tensor | complex, weight: Tensor | complex) -> Tensor:
        """As PyTorch's `lerp_`, in one launch for any layout."""
lerp_: _lerp_
class _less(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `less`, in one launch for any layout."""
less: _less
class _less_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `less_`, in one launch for any layout."""
less_: _less_
class _less_equal(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `less_equal`, in one launch for any layout."""
less_equal: _less_equal
class _less_equal_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `less_equal_`, in one launch for any layout."""
less_equal_: _less_equal_
class _lgamma(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `lgamma`, in one launch for any layout."""
lgamma: _lgamma
class _lgamma_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `lgamma_`, in one launch for any layout."""
lgamma_: _lgamma_
class _log(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log`, in one launch for any layout."""
log: _log
class _log10(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log10`, in one launch for any layout."""
log10: _log10
class _log10_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `log10_`, in one launch for any layout."""
log10_: _log10_
class _log1p(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log1p`, in one launch for any layout."""
log1p: _log1p
class _log1p_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `log1p_`, in one launch for any layout."""
log1p_: _log1p_
class _log2(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log2`, in one launch for any layout."""
log2: _log2
class _log2_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `log2_`, in one launch for any layout."""
log2_: _log2_
class _log_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `log_`, in one launch for any layout."""
log_: _log_
class _log_sigmoid(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log_sigmoid`, in one launch for any layout."""
log_sigmoid: _log_sigmoid
class _log_sigmoid_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, _buffer: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `log_sigmoid_backward`, in one launch for any layout."""
log_sigmoid_backward: _log_sigmoid_backward
class _logaddexp(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logaddexp`, in one launch for any layout."""
logaddexp: _logaddexp
class _logaddexp2(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logaddexp2`, in one launch for any layout."""
logaddexp2: _logaddexp2
class _logical_and(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logical_and`, in one launch for any layout."""
logical_and: _logical_and
class _logical_and_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `logical_and_`, in one launch for any layout."""
logical_and_: _logical_and_
class _logical_not(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logical_not`, in one launch for any layout."""
logical_not: _logical_not
class _logical_not_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `logical_not_`, in one launch for any layout."""
logical_not_: _logical_not_
class _logical_or(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logical_or`, in one launch for any layout."""
logical_or: _logical_or
class _logical_or_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `logical_or_`, in one launch for any layout."""
logical_or_: _logical_or_
class _logical_xor(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logical_xor`, in one launch for any layout."""
logical_xor: _logical_xor
class _logical_xor_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `logical_xor_`, in one launch for any layout."""
logical_xor_: _logical_xor_
class _logit(_Pointwise):
    def __call__(self, input: Tensor | complex, eps: Tensor | complex | None = None, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logit`, in one launch for any layout."""
logit: _logit
class _logit_(_Pointwise):
    def __call__(self, input: Tensor | complex, eps: Tensor | complex | None = None) -> Tensor:
        """As PyTorch's `logit_`, in one launch for any layout."""
logit_: _logit_
class _logit_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, eps: Tensor | complex | None = None, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logit_backward`, in one launch for any layout."""
logit_backward: _logit_backward
class _logsigmoid(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `logsigmoid`, in one launch for any layout."""
logsigmoid: _logsigmoid
class _lt(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `lt`, in one launch for any layout."""
lt: _lt
class _lt_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `lt_`, in one launch for any layout."""
lt_: _lt_
class _masked_fill(_Pointwise):
    def __call__(self, input: Tensor | complex, mask: Tensor | complex, value: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `masked_fill`, in one launch for any layout."""
masked_fill: _masked_fill
class _masked_fill_(_Pointwise):
    def __call__(self, input: Tensor | complex, mask: Tensor | complex, value: Tensor | complex) -> Tensor:
        """As PyTorch's `masked_fill_`, in one launch for any layout."""
masked_fill_: _masked_fill_
class _max(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `max`, in one launch for any layout."""
max: _max
class _maximum(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `maximum`, in one launch for any layout."""
maximum: _maximum
class _min(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `min`, in one launch for any layout."""
min: _min
class _minimum(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `minimum`, in one launch for any layout."""
minimum: _minimum
class _mish(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `mish`, in one launch for any layout."""
mish: _mish
class _mish_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `mish_`, in one launch for any layout."""
mish_: _mish_
class _mish_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `mish_backward`, in one launch for any layout."""
mish_backward: _mish_backward
class _mul(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `mul`, in one launch for any layout."""
mul: _mul
class _mul_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `mul_`, in one launch for any layout."""
mul_: _mul_
class _multiply(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `multiply`, in one launch for any layout."""
multiply: _multiply
class _multiply_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `multiply_`, in one launch for any layout."""
multiply_: _multiply_
class _mvlgamma(_Pointwise):
    def __call__(self, input: Tensor | complex, p: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `mvlgamma`, in one launch for any layout."""
mvlgamma: _mvlgamma
class _mvlgamma_(_Pointwise):
    def __call__(self, input: Tensor | complex, p: Tensor | complex) -> Tensor:
        """As PyTorch's `mvlgamma_`, in one launch for any layout."""
mvlgamma_: _mvlgamma_
class _nan_to_num(_Pointwise):
    def __call__(self, input: Tensor | complex, nan: Tensor | complex | None = None, posinf: Tensor | complex | None = None, neginf: Tensor | complex | None = None, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `nan_to_num`, in one launch for any layout."""
nan_to_num: _nan_to_num
class _nan_to_num_(_Pointwise):
    def __call__(self, input: Tensor | complex, nan: Tensor | complex | None = None, posinf: Tensor | complex | None = None, neginf: Tensor | complex | None = None) -> Tensor:
        """As PyTorch's `nan_to_num_`, in one launch for any layout."""
nan_to_num_: _nan_to_num_
class _native_dropout_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, mask: Tensor | complex, scale: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `native_dropout_backward`, in one launch for any layout."""
native_dropout_backward: _native_dropout_backward
class _ne(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `ne`, in one launch for any layout."""
ne: _ne
class _ne_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `ne_`, in one launch for any layout."""
ne_: _ne_
class _neg(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `neg`, in one launch for any layout."""
neg: _neg
class _neg_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `neg_`, in one launch for any layout."""
neg_: _neg_
class _negative(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `negative`, in one launch for any layout."""
negative: _negative
class _negative_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `negative_`, in one launch for any layout."""
negative_: _negative_
class _nextafter(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `nextafter`, in one launch for any layout."""
nextafter: _nextafter
class _nextafter_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `nextafter_`, in one launch for any layout."""
nextafter_: _nextafter_
class _not_equal(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `not_equal`, in one launch for any layout."""
not_equal: _not_equal
class _not_equal_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `not_equal_`, in one launch for any layout."""
not_equal_: _not_equal_
class _polygamma(_Pointwise):
    def __call__(self, n: Tensor | complex, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `polygamma`, in one launch for any layout."""
polygamma: _polygamma
class _polygamma_(_Pointwise):
    def __call__(self, input: Tensor | complex, n: Tensor | complex) -> Tensor:
        """As PyTorch's `polygamma_`, in one launch for any layout."""
polygamma_: _polygamma_
class _pow(_Pointwise):
    def __call__(self, input: Tensor | complex, exponent: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `pow`, in one launch for any layout."""
pow: _pow
class _pow_(_Pointwise):
    def __call__(self, input: Tensor | complex, exponent: Tensor | complex) -> Tensor:
        """As PyTorch's `pow_`, in one launch for any layout."""
pow_: _pow_
class _rad2deg(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `rad2deg`, in one launch for any layout."""
rad2deg: _rad2deg
class _rad2deg_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `rad2deg_`, in one launch for any layout."""
rad2deg_: _rad2deg_
class _reciprocal(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `reciprocal`, in one launch for any layout."""
reciprocal: _reciprocal
class _reciprocal_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `reciprocal_`, in one launch for any layout."""
reciprocal_: _reciprocal_
class _relu(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `relu`, in one launch for any layout."""
relu: _relu
class _relu6(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `relu6`, in one launch for any layout."""
relu6: _relu6
class _relu6_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `relu6_`, in one launch for any layout."""
relu6_: _relu6_
class _relu_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `relu_`, in one launch for any layout."""
relu_: _relu_
class _remainder(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `remainder`, in one launch for any layout."""
remainder: _remainder
class _remainder_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `remainder_`, in one launch for any layout."""
remainder_: _remainder_
class _round(_Pointwise):
    def __call__(self, input: Tensor | complex, *, decimals: Tensor | complex = 0, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `round`, in one launch for any layout."""
round: _round
class _round_(_Pointwise):
    def __call__(self, input: Tensor | complex, *, decimals: Tensor | complex = 0) -> Tensor:
        """As PyTorch's `round_`, in one launch for any layout."""
round_: _round_
class _rsqrt(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `rsqrt`, in one launch for any layout."""
rsqrt: _rsqrt
class _rsqrt_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `rsqrt_`, in one launch for any layout."""
rsqrt_: _rsqrt_
class _rsub(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `rsub`, in one launch for any layout."""
rsub: _rsub
class _selu(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `selu`, in one launch for any layout."""
selu: _selu
class _selu_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `selu_`, in one launch for any layout."""
selu_: _selu_
class _sgn(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sgn`, in one launch for any layout."""
sgn: _sgn
class _sgn_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sgn_`, in one launch for any layout."""
sgn_: _sgn_
class _sigmoid(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sigmoid`, in one launch for any layout."""
sigmoid: _sigmoid
class _sigmoid_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sigmoid_`, in one launch for any layout."""
sigmoid_: _sigmoid_
class _sigmoid_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, output: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sigmoid_backward`, in one launch for any layout."""
sigmoid_backward: _sigmoid_backward
class _sign(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sign`, in one launch for any layout."""
sign: _sign
class _sign_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sign_`, in one launch for any layout."""
sign_: _sign_
class _signbit(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `signbit`, in one launch for any layout."""
signbit: _signbit
class _silu(_Pointwise):
    def __call__(self, input: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `silu`, in one launch for any layout."""
silu: _silu
class _silu_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `silu_`, in one launch for any layout."""
silu_: _silu_
class _silu_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `silu_backward`, in one launch for any layout."""
silu_backward: _silu_backward
class _sin(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sin`, in one launch for any layout."""
sin: _sin
class _sin_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sin_`, in one launch for any layout."""
sin_: _sin_
class _sinc(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sinc`, in one launch for any layout."""
sinc: _sinc
class _sinc_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sinc_`, in one launch for any layout."""
sinc_: _sinc_
class _sinh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sinh`, in one launch for any layout."""
sinh: _sinh
class _sinh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sinh_`, in one launch for any layout."""
sinh_: _sinh_
class _softplus(_Pointwise):
    def __call__(self, input: Tensor | complex, beta: Tensor | complex = 1.0, threshold: Tensor | complex = 20.0, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `softplus`, in one launch for any layout."""
softplus: _softplus
class _softplus_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, beta: Tensor | complex, threshold: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `softplus_backward`, in one launch for any layout."""
softplus_backward: _softplus_backward
class _softshrink(_Pointwise):
    def __call__(self, input: Tensor | complex, lambd: Tensor | complex = 0.5, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `softshrink`, in one launch for any layout."""
softshrink: _softshrink
class _softshrink_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, lambd: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `softshrink_backward`, in one launch for any layout."""
softshrink_backward: _softshrink_backward
class _special_airy_ai(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_airy_ai`, in one launch for any layout."""
special_airy_ai: _special_airy_ai
class _special_bessel_j0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_bessel_j0`, in one launch for any layout."""
special_bessel_j0: _special_bessel_j0
class _special_bessel_j1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_bessel_j1`, in one launch for any layout."""
special_bessel_j1: _special_bessel_j1
class _special_bessel_y0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_bessel_y0`, in one launch for any layout."""
special_bessel_y0: _special_bessel_y0
class _special_bessel_y1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_bessel_y1`, in one launch for any layout."""
special_bessel_y1: _special_bessel_y1
class _special_chebyshev_polynomial_t(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_chebyshev_polynomial_t`, in one launch for any layout."""
special_chebyshev_polynomial_t: _special_chebyshev_polynomial_t
class _special_chebyshev_polynomial_u(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_chebyshev_polynomial_u`, in one launch for any layout."""
special_chebyshev_polynomial_u: _special_chebyshev_polynomial_u
class _special_chebyshev_polynomial_v(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_chebyshev_polynomial_v`, in one launch for any layout."""
special_chebyshev_polynomial_v: _special_chebyshev_polynomial_v
class _special_chebyshev_polynomial_w(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_chebyshev_polynomial_w`, in one launch for any layout."""
special_chebyshev_polynomial_w: _special_chebyshev_polynomial_w
class _special_entr(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_entr`, in one launch for any layout."""
special_entr: _special_entr
class _special_erfcx(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_erfcx`, in one launch for any layout."""
special_erfcx: _special_erfcx
class _special_hermite_polynomial_h(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_hermite_polynomial_h`, in one launch for any layout."""
special_hermite_polynomial_h: _special_hermite_polynomial_h
class _special_hermite_polynomial_he(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_hermite_polynomial_he`, in one launch for any layout."""
special_hermite_polynomial_he: _special_hermite_polynomial_he
class _special_i0e(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_i0e`, in one launch for any layout."""
special_i0e: _special_i0e
class _special_i1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_i1`, in one launch for any layout."""
special_i1: _special_i1
class _special_i1e(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_i1e`, in one launch for any layout."""
special_i1e: _special_i1e
class _special_laguerre_polynomial_l(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_laguerre_polynomial_l`, in one launch for any layout."""
special_laguerre_polynomial_l: _special_laguerre_polynomial_l
class _special_legendre_polynomial_p(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_legendre_polynomial_p`, in one launch for any layout."""
special_legendre_polynomial_p: _special_legendre_polynomial_p
class _special_log_ndtr(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_log_ndtr`, in one launch for any layout."""
special_log_ndtr: _special_log_ndtr
class _special_modified_bessel_i0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_modified_bessel_i0`, in one launch for any layout."""
special_modified_bessel_i0: _special_modified_bessel_i0
class _special_modified_bessel_i1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_modified_bessel_i1`, in one launch for any layout."""
special_modified_bessel_i1: _special_modified_bessel_i1
class _special_modified_bessel_k0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_modified_bessel_k0`, in one launch for any layout."""
special_modified_bessel_k0: _special_modified_bessel_k0
class _special_modified_bessel_k1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_modified_bessel_k1`, in one launch for any layout."""
special_modified_bessel_k1: _special_modified_bessel_k1
class _special_ndtri(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_ndtri`, in one launch for any layout."""
special_ndtri: _special_ndtri
class _special_scaled_modified_bessel_k0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_scaled_modified_bessel_k0`, in one launch for any layout."""
special_scaled_modified_bessel_k0: _special_scaled_modified_bessel_k0
class _special_scaled_modified_bessel_k1(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_scaled_modified_bessel_k1`, in one launch for any layout."""
special_scaled_modified_bessel_k1: _special_scaled_modified_bessel_k1
class _special_shifted_chebyshev_polynomial_t(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_shifted_chebyshev_polynomial_t`, in one launch for any layout."""
special_shifted_chebyshev_polynomial_t: _special_shifted_chebyshev_polynomial_t
class _special_shifted_chebyshev_polynomial_u(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_shifted_chebyshev_polynomial_u`, in one launch for any layout."""
special_shifted_chebyshev_polynomial_u: _special_shifted_chebyshev_polynomial_u
class _special_shifted_chebyshev_polynomial_v(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_shifted_chebyshev_polynomial_v`, in one launch for any layout."""
special_shifted_chebyshev_polynomial_v: _special_shifted_chebyshev_polynomial_v
class _special_shifted_chebyshev_polynomial_w(_Pointwise):
    def __call__(self, x: Tensor | complex, n: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_shifted_chebyshev_polynomial_w`, in one launch for any layout."""
special_shifted_chebyshev_polynomial_w: _special_shifted_chebyshev_polynomial_w
class _special_spherical_bessel_j0(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_spherical_bessel_j0`, in one launch for any layout."""
special_spherical_bessel_j0: _special_spherical_bessel_j0
class _special_xlog1py(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_xlog1py`, in one launch for any layout."""
special_xlog1py: _special_xlog1py
class _special_zeta(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `special_zeta`, in one launch for any layout."""
special_zeta: _special_zeta
class _sqrt(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sqrt`, in one launch for any layout."""
sqrt: _sqrt
class _sqrt_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `sqrt_`, in one launch for any layout."""
sqrt_: _sqrt_
class _square(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `square`, in one launch for any layout."""
square: _square
class _square_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `square_`, in one launch for any layout."""
square_: _square_
class _sub(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `sub`, in one launch for any layout."""
sub: _sub
class _sub_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1) -> Tensor:
        """As PyTorch's `sub_`, in one launch for any layout."""
sub_: _sub_
class _subtract(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `subtract`, in one launch for any layout."""
subtract: _subtract
class _subtract_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, alpha: Tensor | complex = 1) -> Tensor:
        """As PyTorch's `subtract_`, in one launch for any layout."""
subtract_: _subtract_
class _tan(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `tan`, in one launch for any layout."""
tan: _tan
class _tan_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `tan_`, in one launch for any layout."""
tan_: _tan_
class _tanh(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `tanh`, in one launch for any layout."""
tanh: _tanh
class _tanh_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `tanh_`, in one launch for any layout."""
tanh_: _tanh_
class _tanh_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, output: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `tanh_backward`, in one launch for any layout."""
tanh_backward: _tanh_backward
class _threshold(_Pointwise):
    def __call__(self, input: Tensor | complex, threshold: Tensor | complex, value: Tensor | complex, inplace: bool = False, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `threshold`, in one launch for any layout."""
threshold: _threshold
class _threshold_(_Pointwise):
    def __call__(self, input: Tensor | complex, threshold: Tensor | complex, value: Tensor | complex) -> Tensor:
        """As PyTorch's `threshold_`, in one launch for any layout."""
threshold_: _threshold_
class _threshold_backward(_Pointwise):
    def __call__(self, grad_output: Tensor | complex, input: Tensor | complex, threshold: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `threshold_backward`, in one launch for any layout."""
threshold_backward: _threshold_backward
class _true_divide(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `true_divide`, in one launch for any layout."""
true_divide: _true_divide
class _true_divide_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, rounding_mode: str | None = None) -> Tensor:
        """As PyTorch's `true_divide_`, in one launch for any layout."""
true_divide_: _true_divide_
class _trunc(_Pointwise):
    def __call__(self, input: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `trunc`, in one launch for any layout."""
trunc: _trunc
class _trunc_(_Pointwise):
    def __call__(self, input: Tensor | complex) -> Tensor:
        """As PyTorch's `trunc_`, in one launch for any layout."""
trunc_: _trunc_
class _where(_Pointwise):
    def __call__(self, condition: Tensor | complex, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `where`, in one launch for any layout."""
where: _where
class _xlogy(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex, *, out: Tensor | Sequence[Tensor] | None = None) -> Tensor:
        """As PyTorch's `xlogy`, in one launch for any layout."""
xlogy: _xlogy
class _xlogy_(_Pointwise):
    def __call__(self, input: Tensor | complex, other: Tensor | complex) -> Tensor:
        """As PyTorch's `xlogy_`, in one launch for any layout."""
xlogy_: _xlogy_
