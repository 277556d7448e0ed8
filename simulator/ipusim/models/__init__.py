"""Built-in models, generated in code. Their weights are seeded, and made only when values are asked for."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import onnx

from ipucompiler.errors import Error, suggest
from ipucompiler.importer.model_files import Model, ModelSource, open_model
from ipusim.models.networks import bert, matmul, mlp, resnet

BUILT_IN: dict[str, Callable[[str], Model]] = {
    "resnet18": partial(resnet, blocks=(2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(resnet, blocks=(3, 4, 6, 3), bottleneck=True),
    "bert-base": partial(bert, layers=12, width=768, heads=12),
    "bert-large": partial(bert, layers=24, width=1024, heads=16),
    "mlp": mlp,
}


def resolve(source: ModelSource | Model, dims: Mapping[str, int] | None = None) -> Model:
    """A built-in name, or anything that `open_model` takes."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str):
        if source in BUILT_IN:
            return BUILT_IN[source](source)
        if source.startswith("matmul:"):
            sizes = re.fullmatch(r"matmul:([1-9]\d{0,12})x([1-9]\d{0,12})x([1-9]\d{0,12})", source)
            if not sizes:
                raise Error(f"{source!r} is not of the form matmul:MxKxN, with three positive sizes.")
            m, k, n = map(int, sizes.groups())
            return matmul(source, m, k, n, batched="batch" in (dims or {}))
        if re.fullmatch(r"[\w-]{1,99}", source) and not Path(source).exists():
            raise Error(
                f"there is no file or built-in model {source!r}. {suggest(source, [*BUILT_IN, 'matmul:MxKxN'])}"
            )
    return open_model(source)


def to_onnx(name: str) -> onnx.ModelProto:
    """A built-in model with its weights filled in, for use with other tools."""
    model = resolve(name)
    for stored in model.proto.graph.initializer:
        if stored.name in model.generated:
            stored.raw_data = model.generated[stored.name]().tobytes()
    return model.proto
