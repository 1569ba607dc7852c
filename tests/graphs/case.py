"""A model with its inputs, and the edits that the generator and the shrinker share."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

Feed = dict[str, np.ndarray]

# The doc_string of the nodes that spell out one op. The last of them holds that op instead, in hexadecimal.
_SPELLING = "spelling"


@dataclasses.dataclass(frozen=True)
class Case:
    """`feeds` holds the inputs of each run."""

    model: onnx.ModelProto
    feeds: list[Feed]

    def save(self, path: Path) -> None:
        """Writes the model, and its inputs beside it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, path)
        arrays = {f"{run}:{name}": x for run, feed in enumerate(self.feeds) for name, x in feed.items()}
        np.savez(path.with_suffix(".npz"), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Case":
        feeds: dict[str, Feed] = {}
        with np.load(path.with_suffix(".npz")) as arrays:
            for key, array in arrays.items():
                run, name = key.split(":", 1)
                feeds.setdefault(run, {})[name] = array
        return cls(onnx.load(path), list(feeds.values()) or [{}])

    def nodes(self) -> list[onnx.NodeProto]:
        """Lists every node, in subgraphs and functions too."""
        return [node for body in (self.model.graph, *self.model.functions) for node in walk(body.node)]

    def pruned(self) -> "Case":
        """Removes, in place, whatever the outputs do not need."""
        graph = self.model.graph
        needed = _prune(graph)
        _keep(graph.input, lambda info: info.name in needed)
        for function in reversed(self.model.functions):
            _prune_nodes(function.node, set(function.output))
            if all(node.op_type != function.name for node in self.nodes()):
                self.model.functions.remove(function)
        domains = {"", *(node.domain for node in self.nodes())}
        _keep(self.model.opset_import, lambda entry: entry.domain in domains)
        return Case(self.model, [{name: x for name, x in f.items() if name in needed} for f in self.feeds])


def opset_of(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def mark_spelling(nodes: Sequence[onnx.NodeProto], op: onnx.NodeProto) -> None:
    """Has the judge read `op` in place of `nodes`, whose Floor and Gather no bound could follow."""
    for node in nodes:
        node.doc_string = _SPELLING
    nodes[-1].doc_string = op.SerializeToString().hex()


def meaning(node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Returns the node that the judge reads in place of this one, if any."""
    if node.doc_string == _SPELLING:
        return None
    return onnx.NodeProto.FromString(bytes.fromhex(node.doc_string)) if node.doc_string else node


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def _prune(graph: onnx.GraphProto) -> set[str]:
    """Returns the names that the graph reads and does not compute."""
    needed = _prune_nodes(graph.node, {info.name for info in graph.output})
    computed = {name for node in graph.node for name in node.output}
    _keep(graph.initializer, lambda tensor: tensor.name in needed)
    _keep(graph.value_info, lambda info: info.name in computed)
    return needed - computed


def _prune_nodes(nodes, needed: set[str]) -> set[str]:
    for index in reversed(range(len(nodes))):
        if needed.isdisjoint(nodes[index].output):
            del nodes[index]
        else:
            needed.update(nodes[index].input, *map(_prune, subgraphs(nodes[index])))
    return needed


def _keep(entries, is_wanted) -> None:
    for index in reversed(range(len(entries))):
        if not is_wanted(entries[index]):
            del entries[index]
