"""Where a model's graph is better made in several regions."""

from collections.abc import Iterator, Sequence

from ..capture.recorded import Calls
from .program import ProgramBuilder

# Of one region. An iteration such as Sinkhorn's then repeats a few kernels, and compiles no more.
MOST_REDUCTIONS = 4


def make_in_regions(builder: ProgramBuilder, operands: Sequence[int]) -> None:
    for earlier in _cuts(builder, operands):
        builder.make(earlier)
    builder.make(operands)


def _cuts(builder: ProgramBuilder, operands: Sequence[int]) -> Iterator[Sequence[int]]:
    """The operands to make first, in turn. Each is to be made before the next is asked for."""
    graph = builder.graph
    if any(graph[n].metadata.writes for n in builder.pending(operands)):
        yield _around_writes(builder)
    for n in builder.pending(operands):
        metadata, inputs, results, _ = graph[n]
        if builder.done.issuperset(results):
            continue
        if metadata.is_matmul and _end_of_an_mlp(builder, n) is None:
            yield _with_siblings(builder, n)
        if metadata.is_lookup or (metadata.is_view and _cuts_up_reduced_rows(builder, n)):
            yield [inputs[0]]
        for x in inputs if metadata.is_pointwise and not metadata.is_view else ():
            if x not in builder.done and (small := _about_to_be_broadcast(builder, x, n)):
                yield small
        if metadata.reduces and _count_reductions(builder, inputs) >= MOST_REDUCTIONS:
            yield list(inputs)
        if _ends_a_step(graph, n):
            yield list(results)


def _follows_a_matmul(builder: ProgramBuilder, operands: Sequence[int]) -> bool:
    all_metadata = (builder.graph[n].metadata for n in builder.pending(operands))
    return any(metadata.is_matmul or metadata.is_head for metadata in all_metadata)


def _around_writes(builder: ProgramBuilder) -> list[int]:
    """No read may be put after a write. Both were recorded before any matmul joined them."""
    graph, operands = builder.graph, list[int]()
    for n in builder.pending(builder.wanted + builder.lingering):
        metadata, inputs, results, _ = graph[n]
        if metadata.is_head or _follows_a_matmul(builder, inputs):
            continue
        if not metadata.is_matmul:
            operands += results
            continue
        last = _end_of_an_mlp(builder, n) or n
        if not (_reads_a_write(graph, n) or _reads_a_write(graph, last)):
            operands += graph[last].results
    return operands


def _reads_a_write(graph: Calls, call: int) -> bool:
    read = [x for x in map(graph.behind_views, graph[call].inputs) if x in graph.makers]
    return any(graph.first_in_its_memory(x) not in graph.makers for x in read)


def _end_of_an_mlp(builder: ProgramBuilder, matmul: int) -> int | None:
    """The next matmul. In one region, the activation's kernel sums the first's bias's gradient."""
    graph = builder.graph
    _, inputs, results, _ = graph[matmul]
    has_bias = any(graph.specs[x].requires_grad and len(graph.specs[x].shape) == 1 for x in inputs)
    if not has_bias or _follows_a_matmul(builder, inputs):
        return None
    hidden, matmuls, saves = {*results}, list[int](), False
    for n in builder.pending(builder.wanted):
        metadata, reads, gives, _ = graph[n]
        if hidden.isdisjoint(reads):
            continue
        if metadata.is_matmul:
            matmuls.append(n)
        elif hidden.issuperset(reads) and (metadata.is_pointwise or metadata.is_view):
            hidden.update(gives)
            saves |= any(metadata.saves_input)
        else:
            return None
    is_private = not any(graph.held[x] for x in hidden)
    return matmuls[0] if len(matmuls) == 1 and saves and is_private else None


def _with_siblings(builder: ProgramBuilder, matmul: int) -> list[int]:
    """A region ends in the matmuls that read it, so that their input need not be saved.

    It also splits their results, as into queries, keys and values, to join those gradients itself.
    """
    graph = builder.graph
    before, results = set(builder.pending(graph[matmul].inputs)), [*graph[matmul].results]
    for n in builder.pending(builder.wanted):
        if n != matmul and graph[n].metadata.is_matmul:
            own = set(builder.pending(graph[n].inputs))
            others = (graph[m].metadata for m in own - before)
            if own & before and all(x.is_pointwise or x.is_view or x.is_random for x in others):
                results += graph[n].results
    parts = (
        call.results for call in graph.calls if call.metadata.is_view and len(call.results) > 1
    )
    held = [x for own in parts for x in own if graph.held[x] and x not in builder.done]
    return results + [x for x in held if graph.behind_views(x) in results]


def _count_reductions(builder: ProgramBuilder, operands: Sequence[int]) -> int:
    return sum(builder.graph[n].metadata.reduces for n in builder.pending(operands))


def _cuts_up_reduced_rows(builder: ProgramBuilder, view: int) -> bool:
    """A kernel takes a row whole or in halves. Other parts would cost it float32 buffers."""
    graph = builder.graph
    _, (source, *_), (result, *_), _ = graph[view]
    if not _count_reductions(builder, [source]):
        return False
    rows, part = graph.guarded[source], graph.guarded[result]
    if part.numel >= rows.numel:
        return False
    is_whole = rows.numel == graph.guarded[graph.behind_views(source, builder.done)].numel
    is_half = part.strides == rows.strides and 2 * part.shape[-1] == rows.shape[-1]
    return not (is_whole and is_half and 2 * part.numel == rows.numel)


def _about_to_be_broadcast(builder: ProgramBuilder, operand: int, reader: int) -> list[int]:
    """It is stored, with all that is beside it, or it would be computed many times over."""
    graph, done = builder.graph, builder.done
    related = {operand}
    for n in [*reversed(range(reader)), *range(reader)]:
        if graph[n].metadata.is_matmul or graph[n].metadata.is_head:
            continue
        own = {*graph[n].inputs, *graph[n].results} - done
        related |= own if not own.isdisjoint(related) else set()
    touched = related.union(graph[graph.makers[x]].inputs[0] for x in related)
    size, result = (
        max(graph.guarded[x].numel for x in touched),
        graph.guarded[graph[reader].results[0]],
    )
    if not result.shape or not result.shape[-1] < size <= result.numel // 2:
        return []
    needed = builder.pending(builder.wanted)
    return [
        x
        for x in sorted(related)
        if graph.makers[x] in needed and not _follows_a_matmul(builder, [x])
    ]


def _ends_a_step(graph: Calls, call: int) -> bool:
    """Of a recurrence whose every state is held. Its steps then share a kernel, however many."""
    metadata, _, results, _ = graph[call]
    if metadata.is_view or not graph.held[results[0]]:
        return False
    alike = [
        n
        for n, each in enumerate(graph.calls)
        if each.metadata is metadata and graph.held[each.results[0]]
    ]
    products = {x for each in graph.calls if each.metadata.is_matmul for x in each.results}
    return any(n > call and call in graph.ancestors(graph[n].inputs, products) for n in alike)
