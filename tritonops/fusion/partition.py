"""Group a graph's fusable calls into regions.

Two fusable calls may share a kernel unless a path between them leaves it. The recorder runs a graph
as soon as an unfusable call reads it, so no path leaves a graph and comes back, and any graph could
be one region. Walk its calls in order, and end a region wherever one larger region would move more
bytes, save more, or compile a kernel that no other layer shares. `_cuts_at` has the rules.

torch.fx's CapabilityBasedPartitioner takes cubic time, and joins unrelated nodes of all layers,
whose operands must then all be alive at once.
"""

from collections.abc import Iterator, Sequence

from ..capture.recorded import RecordedCall, RecordedGraph
from .builder import ProgramBuilder

# Of one region. An iteration such as Sinkhorn's then repeats a few kernels, and compiles no more.
MOST_REDUCTIONS = 4


def partition(builder: ProgramBuilder, operands: Sequence[int]) -> None:
    """Add the regions that compute these operands."""
    if any(call.metadata.writes for call in builder.pending(operands)):
        builder.add_region(_around_writes(builder))
    for call in builder.pending(operands):
        if not builder.done.issuperset(call.results):
            for region_results in _cuts_at(builder, call):
                builder.add_region(region_results)
    builder.add_region(operands)


def compute_first(builder: ProgramBuilder, operands: Sequence[int]) -> None:
    """Add the steps that store these operands, and put off every matmul that they do not need."""
    wanted, postponed = builder.wanted, builder.postponed
    builder.wanted, builder.postponed = list(operands), wanted + postponed
    partition(builder, operands)
    builder.add_eager(builder.pending(operands))  # the views among them
    builder.wanted, builder.postponed = wanted, postponed


def _cuts_at(builder: ProgramBuilder, call: RecordedCall) -> Iterator[Sequence[int]]:
    """The operands that end a region here. Each region is added before the next rule is tried."""
    metadata = call.metadata
    if metadata.is_matmul and not metadata.results[0].requires_grad:
        yield call.inputs  # with no backward, it gains nothing from their region
    if metadata.is_matmul and _second_matmul_of_mlp(builder, call) is None:
        yield _results_with_siblings(builder, call)
    if metadata.is_lookup or (metadata.is_view and _splits_reduced_rows(builder, call)):
        yield call.inputs[:1]
    if metadata.is_pointwise and not metadata.is_view:
        for x in call.inputs:
            if x not in builder.done and (small := _before_broadcast(builder, x, call)):
                yield small
    if metadata.reduces and _count_reductions(builder, call.inputs) >= MOST_REDUCTIONS:
        yield call.inputs
    if _ends_step_of_recurrence(builder.graph, call):
        yield call.results


def _is_pointwise_or_view(call: RecordedCall) -> bool:
    return call.metadata.is_pointwise or call.metadata.is_view


def _follows_matmul(builder: ProgramBuilder, operands: Sequence[int]) -> bool:
    return any(x.metadata.is_matmul or x.metadata.is_head for x in builder.pending(operands))


def _count_reductions(builder: ProgramBuilder, operands: Sequence[int]) -> int:
    return sum(call.metadata.reduces for call in builder.pending(operands))


def _around_writes(builder: ProgramBuilder) -> list[int]:
    """The results of the first region, which has every write and every read of an old value.

    No cut can then put a read after a write. The recorder adds no write to a graph with a matmul,
    so all those calls come before the matmuls.
    """
    graph, operands = builder.graph, list[int]()
    wanted = builder.pending(builder.wanted)
    for call in builder.pending(builder.wanted + builder.postponed):
        if call.metadata.is_head or _follows_matmul(builder, call.inputs):
            continue
        if not call.metadata.is_matmul:
            operands += call.results
            continue
        if call not in wanted:
            continue
        last = _second_matmul_of_mlp(builder, call) or call
        if not _reads_overwritten_input(graph, call) and not _reads_overwritten_input(graph, last):
            operands += last.results
    return operands


def _reads_overwritten_input(graph: RecordedGraph, call: RecordedCall) -> bool:
    bases = map(graph.base_of, call.inputs)
    return any(x in graph.producers and graph.before_writes(x) in graph.inputs for x in bases)


def _second_matmul_of_mlp(builder: ProgramBuilder, first: RecordedCall) -> RecordedCall | None:
    """The matmul that reads `first`'s activation, or None if these are not an MLP with a bias.

    In one region with both, the activation's backward kernel also sums the bias's gradient.
    """
    graph = builder.graph
    specs = (graph.specs[x] for x in first.inputs)
    has_bias = any(spec.requires_grad and len(spec.shape) == 1 for spec in specs)
    if not has_bias or _follows_matmul(builder, first.inputs):
        return None
    hidden, matmuls, saves = set(first.results), list[RecordedCall](), False
    for call in builder.pending(builder.wanted):
        if hidden.isdisjoint(call.inputs):
            continue
        if call.metadata.is_matmul:
            matmuls.append(call)
        elif hidden.issuperset(call.inputs) and _is_pointwise_or_view(call):
            hidden.update(call.results)
            saves |= any(call.metadata.saves_input)
        else:
            return None
    is_private = not any(graph.held[x] for x in hidden)
    return matmuls[0] if len(matmuls) == 1 and saves and is_private else None


def _results_with_siblings(builder: ProgramBuilder, matmul: RecordedCall) -> list[int]:
    """A region ends in all the matmuls that read it, so that their input need not be saved.

    It also splits their results, as into queries, keys and values, to join those gradients itself.
    """
    graph, results = builder.graph, list(matmul.results)
    before = set(builder.pending(matmul.inputs))
    for other in builder.pending(builder.wanted):
        if other is not matmul and other.metadata.is_matmul:
            own = set(builder.pending(other.inputs))
            is_cheap = (_is_pointwise_or_view(x) or x.metadata.is_random for x in own - before)
            if own & before and all(is_cheap) and not _would_raise_peak(graph, matmul, other):
                results += other.results
    splits = (call for call in graph.calls if call.metadata.is_view and len(call.results) > 1)
    parts = [x for call in splits for x in call.results if graph.base_of(x) in results]
    ends = (_after_linear_steps(builder, x) for x in parts if x not in builder.done)
    return results + [x for x in ends if graph.held[x]]


def _after_linear_steps(builder: ProgramBuilder, part: int) -> int:
    """What a part becomes by views and by ops that save nothing, such as a query's scaling.

    Their gradients cost nothing in the kernel that joins the parts' gradients. The chain ends at
    the first tensor that Python holds. If any other call comes before that, the part is the end.
    """
    graph, end = builder.graph, part
    for call in builder.pending(builder.wanted):
        if end not in call.inputs or graph.held[end]:
            continue
        is_unary = len(call.inputs) == len(call.results) == 1 and not call.metadata.writes
        saves_nothing = _is_pointwise_or_view(call) and not call.metadata.saves
        if not (is_unary and saves_nothing and graph.specs[end].requires_grad):
            return part
        end = call.results[0]
    return end


def _would_raise_peak(graph: RecordedGraph, matmul: RecordedCall, sibling: RecordedCall) -> bool:
    """Backward holds all siblings' input gradients at once, which can set a checkpoint's peak.

    So there a float32 adapter on a 16-bit layer gets a region of its own.
    """
    own, other = (call.metadata.results[0].dtype.itemsize for call in (matmul, sibling))
    return graph.is_checkpointed and other > own


def _splits_reduced_rows(builder: ProgramBuilder, view: RecordedCall) -> bool:
    """A kernel takes a reduced row whole or in halves. Other parts would need float32 buffers."""
    graph, source = builder.graph, view.inputs[0]
    if not _count_reductions(builder, [source]):
        return False
    rows, part = graph.guarded[source], graph.guarded[view.results[0]]
    if part.numel >= rows.numel:
        return False
    is_whole = rows.numel == graph.guarded[graph.base_of(source, builder.done)].numel
    is_half = part.strides == rows.strides and 2 * part.shape[-1] == rows.shape[-1]
    return not (is_whole and is_half and 2 * part.numel == rows.numel)


def _before_broadcast(builder: ProgramBuilder, operand: int, reader: RecordedCall) -> list[int]:
    """A small operand is stored before it is broadcast, or it would be computed many times over.

    So are the operands that are connected to it, such as the sine beside a rotary cosine.
    """
    graph, connected = builder.graph, {operand}
    earlier = graph.calls[: reader.number]
    for call in [*reversed(earlier), *earlier]:
        own = set(call.operands) - builder.done
        if not (call.metadata.is_matmul or call.metadata.is_head or own.isdisjoint(connected)):
            connected |= own
    touched = connected.union(graph.producers[x].inputs[0] for x in connected)
    size = max(graph.guarded[x].numel for x in touched)
    result = graph.guarded[reader.results[0]]
    if not result.shape or not result.shape[-1] < size <= result.numel // 2:
        return []
    needed = builder.pending(builder.wanted)
    candidates = (x for x in sorted(connected) if graph.producers[x] in needed)
    return [x for x in candidates if not _follows_matmul(builder, [x])]


def _ends_step_of_recurrence(graph: RecordedGraph, call: RecordedCall) -> bool:
    """Where every state is held, each step is a region, so that all steps share a kernel."""
    if call.metadata.is_view or not graph.held[call.results[0]]:
        return False
    products = {x for each in graph.calls if each.metadata.is_matmul for x in each.results}
    return any(
        later.metadata is call.metadata
        and graph.held[later.results[0]]
        and call in graph.ancestors(later.inputs, products)
        for later in graph.calls[call.number + 1 :]
    )
