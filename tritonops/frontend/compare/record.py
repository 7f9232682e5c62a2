"""What a run is asked to do, and what it finds. Both are small enough to pass between processes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...report import Peak
from .fingerprint import Fingerprint

Fingerprints = dict[str, Fingerprint]


class RunRequest(NamedTuple):
    is_fused: bool
    steps: int  # whose values are compared
    watched_step: int | None = None  # the run reads each module's output in this step, and stops
    is_control: bool = False  # it changes last bits, to show how far rounding moves this model
    is_rerun: bool = False  # so it measures no costs


class ModulePoint(NamedTuple):
    """A tensor at a module's boundary."""

    module: str
    kind: str  # its class
    what: str  # such as "output[0]"
    call: int  # a module may be called many times in a step


@dataclass
class StepRecord:
    weights: Fingerprints = field(default_factory=dict)  # of models that this step first calls
    inputs: Fingerprints = field(default_factory=dict)  # of its first call of a model
    results: Fingerprints = field(default_factory=dict)
    integers: Fingerprints = field(default_factory=dict)  # among the results
    gradients: Fingerprints = field(default_factory=dict)
    # In the order in which they were computed: forward's, and then backward's.
    modules: dict[ModulePoint, Fingerprint] = field(default_factory=dict)
    loss: float | None = None
    random_state: int = 0  # a checksum, at the step's end
    has_scaler: bool = False

    @property
    def is_skipped(self) -> bool:
        """A `GradScaler` leaves the weights alone after a gradient overflows."""
        return self.has_scaler and not all(x.is_finite for x in self.gradients.values())


class LaunchCount(NamedTuple):
    pytorch: int
    triton: int


@dataclass
class RunRecord:
    steps: list[StepRecord] = field(default_factory=list)
    formats: set[str] = field(default_factory=set)  # the floating-point ones that it computes in
    has_driver: bool = False  # for the model's device, so that kernels can run there
    has_launched: bool = False  # a kernel of ours
    launches: LaunchCount | None = None
    peak: Peak | None = None
    seconds: list[float] = field(default_factory=list)  # of each timed step
    gpu: str | None = None  # its name, if the model is on one
    bad_loss_step: int | None = None  # the first of the measured steps whose loss is not finite
    error: str | None = None  # that ended it
    notes: list[str] = field(default_factory=list)
