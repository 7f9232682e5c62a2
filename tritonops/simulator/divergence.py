"""Reconverge the lanes of an AMD warp after a divergent branch.

The simulator runs each lane by itself, but an instruction that reads other lanes must see just
those that a GPU would run with it. PTX names them in a mask. LLVM IR does not, and Triton's atomics
for AMD use such instructions inside branches and loops.

So the kernel's basic blocks are numbered in topological order, ignoring back edges. A lane's
position is the number of its basic block. Of the lanes that wait at a cross-lane instruction,
machine.cpp resumes those at the lowest position.
"""

import itertools
import re
from collections.abc import Iterator

import networkx  # which torch brings

_LABEL = r'[\w.$-]+|"[^"]*"'
_BODY = re.compile(r"(?ms)^(define void @[^\n]*\n)(.*?)^}")
_ENTRY = "entry block"  # which usually has no label in the IR
_DECLARATIONS = """
declare void @note_position(i32)
declare void @wait_for_loop(i32)
"""


def with_positions(ir: str) -> str:
    """The IR, with each basic block of its kernel telling the machine its number."""
    ir = _BODY.sub(lambda kernel: kernel[1] + _numbered(kernel[2]) + "}", ir, count=1)
    return ir + _DECLARATIONS


def _numbered(body: str) -> str:
    parts = re.split(rf"(?m)^({_LABEL}):.*\n", body)
    blocks = dict(zip([_ENTRY, *parts[1::2]], parts[::2], strict=True))
    if not blocks[_ENTRY].strip():  # it has taken the label of an inlined function's block
        del blocks[_ENTRY]
    branches = {label: re.findall(rf"label %({_LABEL})", text) for label, text in blocks.items()}
    calls = dict.fromkeys(blocks, "")
    for position, (label, is_back_edge) in enumerate(_in_order(networkx.DiGraph(branches))):
        if is_back_edge:
            # A header waits at a position after its loop's body, and then takes its own.
            # So no lane starts an iteration before the others have finished the last.
            calls[label] = f"call void @wait_for_loop(i32 {position})\n{calls[label]}"
        else:
            calls[label] = f"call void @note_position(i32 {position})\n"
    return "".join(_block(label, text, calls[label]) for label, text in blocks.items())


def _in_order(graph: networkx.DiGraph) -> Iterator[tuple[str, bool]]:
    """Each basic block after its predecessors, and a loop's header again for its back edges."""
    components = networkx.condensation(graph)
    for component in networkx.topological_sort(components):
        members = components.nodes[component]["members"]
        inside = graph.subgraph(members).copy()
        if not inside.edges:
            yield next(iter(members)), False
            continue
        # Only an irreducible loop has several entries, and any of them will do.
        header = min(label for label in members if graph.in_degree(label) > inside.in_degree(label))
        inside.remove_edges_from(list(inside.in_edges(header)))
        yield from _in_order(inside)
        yield header, True


def _block(label: str, text: str, calls: str) -> str:
    """LLVM wants a block's phi nodes before any call."""
    lines = text.splitlines(keepends=True)
    phis = list(itertools.takewhile(lambda line: " = phi " in line or not line.strip(), lines))
    heading = "" if label == _ENTRY else f"{label}:\n"
    return "".join([heading, *phis, calls, *lines[len(phis) :]])
