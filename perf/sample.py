"""The simulator's counts for the first programs of a launch that would take it too long."""

import math

from tritonops.simulator import translate

SAMPLE = 128  # programs that run, or a 256th of them if that is fewer


def sampled(launcher, grid, arguments, memory, find_more):
    """Their loads and stores, and how many times as many programs the launch has."""
    count = min(SAMPLE, math.ceil(grid[0] / 256))
    # A kernel that strides by the size of its grid must see the whole one's.
    ptx = launcher.file(".ptx").read_text().replace("%nctaid.x", str(grid[0]))
    program = launcher.program._replace(code=translate.code_of(ptx))
    done = program.run((count, 1, 1), arguments, memory, find_more, True)
    return (done.loads, done.stores), math.prod(grid) / count
