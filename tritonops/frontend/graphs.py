"""Runs an FX graph under the recorder, so that it fuses whatever a model would."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..compat.dispatcher import pytree
from ..compat.tensors import materialise
from ..fusion.native import Caller
from ..fusion.policies.model import model_site
from ..report import Tally

aten = torch.ops.aten
_EMBEDDINGS = functional.embedding, torch.embedding, aten.embedding.default


class FusedGraph:
    def __init__(self, module: fx.GraphModule, tally: Tally) -> None:
        self.module, self.tally = module, tally
        self._vocabularies = _vocabularies(module.graph)
        self._caller: Caller | None = None

    def run(self, module: fx.GraphModule, *args: object) -> object:
        """Its own module, or one of that module's subgraphs."""
        if self._caller is None:
            site = model_site(self.tally, "", vocabularies=self._vocabularies)
            if site is None:
                return module.forward(*args)
            self._caller = site.module_caller()
        results = self._caller(module.forward, args, {})
        # Dynamo's guards tell a lazy tensor from a plain one, and would compile what follows again.
        for x in pytree.tree_leaves(results):
            if isinstance(x, Tensor):
                materialise(x)
        return results


def remove_tracer_ops(graph: fx.Graph) -> None:
    """Export and AOTAutograd add these two ops, each of which would end a region."""
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:  # before each cast
            graph.erase_node(node)
        elif node.target is aten._unsafe_view.default:  # in a `reshape` that copies
            node.target = aten.view.default


def _vocabularies(graph: fx.Graph) -> set[int]:
    """The sizes by which a linear layer is known to make logits that need not be stored.

    Logits that the graph returns must be stored, so they would gain nothing by chunks.
    """
    lookups = (node for node in graph.nodes if node.target in _EMBEDDINGS)
    tables = (x for node in lookups for x in _examples_read_by(node) if x.is_floating_point())
    largest = max((x.shape[0] for x in tables if type(x.shape[0]) is int), default=None)
    returned = (size for x in _examples_read_by(graph.output_node()) for size in x.shape)
    is_returned = any(type(size) is int and size == largest for size in returned)
    return set() if largest is None or is_returned else {largest}


def _examples_read_by(node: fx.Node) -> Iterator[Tensor]:
    for source in node.all_input_nodes:
        example = source.meta.get("example_value", source.meta.get("val"))  # Dynamo's, or export's
        yield from (x for x in pytree.tree_leaves(example) if isinstance(x, Tensor))
