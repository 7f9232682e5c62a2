"""Lists the counts that are over 2% worse in NEW than in OLD, and the times that moved.

The exit status is 1 if a count is worse, or if NEW lacks a figure of OLD's. Times do not affect it,
since they are noisy.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

COUNT_TOLERANCE = 0.02
MORE_IS_BETTER = {"coalescing", "request", "resident", "busy"}
# These describe the work, or repeat another figure.
NOT_COMPARED = {"losses", "multiples", "tokens", "by size"}

Name = tuple[str, ...]  # the keys that lead to a figure: its table, its row, and so on


class Figure(NamedTuple):
    value: float
    is_time: bool


def worst_of(kernels: list[dict[str, Any]]) -> dict[str, float]:
    """Launches cannot be paired between two runs, since a change may fuse or split them."""
    highest = {key: max(kernel[key] for kernel in kernels) for key in ("registers", "spills")}
    lowest = {key: min(kernel[key] for kernel in kernels) for key in ("resident", "busy")}
    return highest | lowest


def figures(results: dict[str, Any], path: Name = ()) -> Iterator[tuple[Name, Figure]]:
    """Every number in the nested dictionaries."""
    if "ratio" in results and "seconds" in results:  # only the ratio survives a busy machine
        yield (*path, "ratio"), Figure(results["ratio"], is_time=True)
        return
    for key, value in results.items():
        name = (*path, key)
        if key in NOT_COMPARED:
            continue
        if isinstance(value, dict):
            yield from figures(value, name)
        elif key == "kernels":
            yield from figures(worst_of(value), name)
        elif isinstance(value, list):
            yield from figures({str(index): item for index, item in enumerate(value)}, name)
        elif isinstance(value, int | float):
            yield name, Figure(value, is_time=key == "host" or "seconds" in name)


def is_worse(name: Name, old: float, new: float) -> bool:
    loss = old - new if name[-1] in MORE_IS_BETTER else new - old
    return loss > COUNT_TOLERANCE * abs(old)


def change(name: Name, old: float, new: float) -> str:
    share = f" ({(new - old) / abs(old):+.1%})" if old else ""
    return f"{' / '.join(name)}: {old:.4g} -> {new:.4g}{share}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m perf.compare", description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument(
        "--noise", type=float, default=0.1, help="the share by which a time may move: 0.1"
    )
    options = parser.parse_args(arguments)
    before = dict(figures(json.loads(options.old.read_text())))
    after = dict(figures(json.loads(options.new.read_text())))

    worse, moved, missing = [], [], []
    for name, (old, is_time) in before.items():
        if name not in after:
            missing.append(" / ".join(name[:2]))
            continue
        new = after[name].value
        if is_time and abs(new - old) > options.noise * old:
            moved.append(change(name, old, new))
        elif not is_time and is_worse(name, old, new):
            worse.append(change(name, old, new))

    sections = {
        f"Counts that are worse by over {COUNT_TOLERANCE:.0%}": worse,
        f"Times and host-time ratios that moved by over {options.noise:.0%}": moved,
        "Rows that lack a figure in the new file": list(dict.fromkeys(missing)),
    }
    for heading, lines in sections.items():
        print(f"{heading}: {len(lines)}", *lines, sep="\n  ")
    return int(bool(worse or missing))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
