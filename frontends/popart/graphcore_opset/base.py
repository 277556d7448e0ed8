"""What the families of ai.graphcore ops share."""

from collections.abc import Callable, Sequence
from typing import Any

from popart.debug_context import Name
from popart.enums import ReductionType, ScatterReduction
from popart.graph_draft import GraphDraft, check_inputs
from popart.shapes import GRAPHCORE_DOMAIN

Ids = Sequence[str]
Ints = Sequence[int]


def plain(op_type: str, input_count: int = 1) -> Callable[..., str]:
    """The method of an op that has no attributes."""

    def add(self: "Family", args: Ids, debugContext: Name = "") -> str:
        return self._one(op_type, args, input_count, debugContext)

    return add


def ints(values: Ints | None) -> list[int] | None:
    return None if values is None else [int(value) for value in values]


def reduction_name(kind: ReductionType | ScatterReduction) -> str:
    if not isinstance(kind, ReductionType | ScatterReduction):
        raise TypeError(f"reduction must be a popart.ReductionType or a popart.ScatterReduction, not {kind!r}.")
    return "None" if kind.name == "NoReduction" else kind.name


class Family:
    def __init__(self, draft: GraphDraft) -> None:
        self._draft = draft

    def _add(
        self, op_type: str, args: Ids, inputs: int | tuple[int, int], name: Name, outputs: int, **attributes: Any
    ) -> list[str]:
        fewest, most = (inputs, inputs) if isinstance(inputs, int) else inputs
        check_inputs(f"{GRAPHCORE_DOMAIN}.{op_type}:1", args, fewest, most)
        return self._draft.add_node(op_type, args, attributes, outputs, name, GRAPHCORE_DOMAIN)

    def _one(self, op_type: str, args: Ids, inputs: int | tuple[int, int], name: Name, **attributes: Any) -> str:
        return self._add(op_type, args, inputs, name, 1, **attributes)[0]
