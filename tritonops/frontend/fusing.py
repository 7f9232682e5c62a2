"""`fusing`: what `fuse_model` does, for a block of code."""

import contextlib

from ..fusion.native import native
from ..fusion.policies.model import model_site
from ..report import Report, Tally


def fusing() -> contextlib.AbstractContextManager[Report]:
    """Run a block's memory-bound calls on fused kernels, in this thread. It yields the report."""
    tally = Tally()
    report, site = Report(tally.up_to_date), model_site(tally, "")
    return contextlib.nullcontext(report) if site is None else native().Block(site, report, False)
