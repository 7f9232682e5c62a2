"""usage: python -m perf.sweep [PATTERN]

Times the cases whose names match under alternatives to the planner's rules, on a GPU. Prints each
as a share of the copy ceiling. A rule worth changing shows as a column that beats the first.
"""

import gc
import re
import statistics
import sys
import timeit
from dataclasses import replace

import torch

from tritonops.compiler.schedule.tiles import tiling
from tritonops.dispatch.cache import Bounded
from tritonops.runtime.native import fast_path

from .cases import CASES
from .peers import on_every_core
from .timing import Replay, argument_sets, large_copy

CURRENT = tiling.RULES
RUNS = {
    f"w{warps}v{vectors}": replace(CURRENT, warps=warps, vectors=vectors)
    for warps, vectors in [(4, 1), (4, 4), (8, 1), (8, 2), (2, 2), (16, 1)]
} | {
    "uniform": replace(CURRENT, own_widths=False),
    "p1": replace(CURRENT, pieces=1),
    "p1v1": replace(CURRENT, pieces=1, vectors=1),
    "p4v4": replace(CURRENT, pieces=4, vectors=4),
    "evict": replace(CURRENT, load_policy="evict_first"),
    "st.cs": replace(CURRENT, store_policy=".cs"),
}
LISTS = {
    f"a{accesses}v{vectors}": replace(CURRENT, list_accesses=accesses, vectors=vectors)
    for accesses, vectors in [(2, 2), (4, 2), (16, 2), (32, 2), (2, 4), (8, 4), (8, 1)]
}
SQUARES = {
    "{}x{}w{}".format(*tile): replace(CURRENT, tiles=dict.fromkeys(CURRENT.tiles, tile))
    for tile in [
        *[(32, 32, 4), (32, 64, 4), (64, 32, 4), (64, 64, 4), (64, 64, 8), (64, 64, 16)],
        *[(32, 128, 8), (128, 32, 8), (64, 128, 8), (128, 64, 8), (128, 128, 8), (128, 128, 16)],
    ]
}


def use(rules):
    tiling.RULES = rules
    if native := fast_path.native_module():
        native.invalidate_plans()
    for cache in CACHES:
        cache.clear()


CACHES = [found for found in gc.get_objects() if type(found) is Bounded]


def alternatives(case):
    is_tiled = re.search("transposed|NHWC|column-major", f"{case.kind} {case.name}")
    return {"current": CURRENT} | (SQUARES if is_tiled else LISTS if case.kind == "list" else RUNS)


def compile_ahead(index):
    """Fill Triton's disk cache."""
    case = CASES[index]
    args = case.make(case.full)
    for rules in alternatives(case).values():
        use(rules)
        case.calling(case.ours)(*args)
    del args
    torch.cuda.empty_cache()


def bandwidth(replay, moved):
    """Bytes a second."""
    seconds = statistics.median(timeit.repeat(replay, number=1))
    return moved * replay.calls / seconds


def main(pattern=""):
    chosen = [n for n, case in enumerate(CASES) if re.search(pattern, f"{case.kind} {case.name}")]
    on_every_core(compile_ahead, chosen)
    ceiling = bandwidth(*large_copy())
    print(f"{torch.cuda.get_device_name()}: copy ceiling {ceiling / 1e9:.0f} GB/s")
    cases = [CASES[n] for n in chosen]
    cases.sort(key=lambda case: list(alternatives(case))[1], reverse=True)  # alike columns together
    header = None
    for case in cases:
        sets, moved = argument_sets(case)
        columns = ["eager", *alternatives(case)]
        if columns != header:
            header = columns
            print(" " * 30, *(f"{name:>6}" for name in header))
        speeds = [bandwidth(Replay(case.calling(case.eager), sets, moved), moved)]
        for rules in alternatives(case).values():
            use(rules)
            speeds.append(bandwidth(Replay(case.calling(case.ours), sets, moved), moved))
        shares = (f"{100 * speed / ceiling:6.1f}" for speed in speeds)
        print(f"{case.name:30.30}", *shares, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
