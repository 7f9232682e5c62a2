"""`fusing`: what `fuse_model` does, for a block of code."""

import contextlib

from ..fusion.policies.model import model_policy
from ..fusion.sites import new_site, why_plain
from ..report import Report, Tally
from ..runtime.native.module import extension


def fusing() -> contextlib.AbstractContextManager[Report]:
    """Run a block's memory-bound calls on fused kernels, in this thread. It yields the report."""
    tally = Tally()
    report = Report(tally.up_to_date)
    if (policy := model_policy()) is None or extension.module is None:
        tally.left["", "block", why_plain()] = 1
        return contextlib.nullcontext(report)
    tally.counters.append(("", (place := new_site(policy)).counts))
    return extension.module.Block(place, report, False)  # type: ignore[no-any-return]
