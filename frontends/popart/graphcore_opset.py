"""`builder.aiGraphcore`: the ops of the ai.graphcore domain. The compiler's importer gives them their meaning."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from popart.debug_context import Name
from popart.enums import DataType, InitType, ReductionType, ScatterReduction
from popart.exceptions import not_supported, popart_exception
from popart.graph_draft import GraphDraft, check_inputs
from popart.onnx_opset import AiOnnx, subgraph_of
from popart.shapes import GRAPHCORE_DOMAIN
from popart.tensor_info import onnx_type
from popart.translation import memory_proportion, partials_type

Ids = Sequence[str]
Ints = Sequence[int]
_MANY = 1 << 31


def _plain(op_type: str, input_count: int = 1) -> Callable[..., str]:
    """The method of an op that has no attributes."""

    def add(self: "AiGraphcore", args: Ids, debugContext: Name = "") -> str:
        return self._one(op_type, args, input_count, debugContext)

    return add


def _collective(self: "AiGraphcore", name: str, *args: Any, **keywords: Any) -> str:
    raise not_supported(f"aiGraphcore.{name}", "several IPUs")


def _ints(values: Ints | None) -> list[int] | None:
    return None if values is None else [int(value) for value in values]


def _reduction(kind: ReductionType | ScatterReduction) -> str:
    if not isinstance(kind, ReductionType | ScatterReduction):
        raise TypeError(f"reduction must be a popart.ReductionType or a popart.ScatterReduction, not {kind!r}.")
    return "None" if kind.name == "NoReduction" else kind.name


class AiGraphcore:
    version = 1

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

    detach = _plain("Detach")
    nop = _plain("Nop")
    gelu = _plain("Gelu")
    geluerf = _plain("GeluErf")
    swish = _plain("Swish")
    expm1 = _plain("Expm1")
    log1p = _plain("Log1p")
    round = _plain("Round")
    nearbyint = _plain("NearbyInt")
    atan2 = _plain("Atan2", 2)
    fmod = _plain("Fmod", 2)
    remainder = _plain("Remainder", 2)
    bitwisenot = _plain("BitwiseNot")
    bitwiseand = _plain("BitwiseAnd", 2)
    bitwiseor = _plain("BitwiseOr", 2)
    bitwisexor = _plain("BitwiseXor", 2)
    bitwisexnor = _plain("BitwiseXnor", 2)
    copyvarupdate = _plain("CopyVarUpdate", 2)
    splineweighting = _plain("SplineWeighting", 4)
    replicatedallreduce = functools.partialmethod(_collective, "replicatedallreduce")
    replicatedreducescatter = functools.partialmethod(_collective, "replicatedreducescatter")
    replicatedallgather = functools.partialmethod(_collective, "replicatedallgather")

    # Losses

    def l1loss(
        self,
        args: Ids,
        lambda_: float | None = None,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: Name = "",
        **keyword: float,
    ) -> str:
        weight = keyword.pop("lambda", lambda_)  # `lambda` is reserved in Python, yet it is PopART's name.
        if weight is None or keyword:
            raise TypeError(
                "l1loss(): incompatible function arguments. It takes args, lambda, reduction, debugContext."
            )
        return self._one("L1", args, 1, debugContext, reduction=_reduction(reduction), **{"lambda": float(weight)})

    def identityloss(self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Name = "") -> str:
        return self._one("IdentityLoss", args, 1, debugContext, reduction=_reduction(reduction))

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Name = "",
    ) -> str:
        attributes = {"ignoreIndex": ignoreIndex, "inputIsLogProbability": int(inputIsLogProbability)}
        return self._one("Nll", args, 2, debugContext, reduction=_reduction(reduction), **attributes)

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: Name = "",
    ) -> str:
        attributes = {"blank": blank, "outDataType": onnx_type(outDataType) or None, "zeroInfinity": int(zeroInfinity)}
        return self._one("Ctc", args, 4, debugContext, reduction=_reduction(reduction), **attributes)

    def ctcbeamsearchdecoder(
        self, args: Ids, blank: int = 0, beam_width: int = 100, top_paths: int = 1, debug_context: Name = ""
    ) -> list[str]:
        attributes = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
        return self._add("CtcBeamSearchDecoder", args, 2, debug_context, 3, **attributes)

    # Arithmetic and layers

    def scale(self, args: Ids, scale: float, debugContext: Name = "") -> str:
        return self._one("Scale", args, 1, debugContext, scale=float(scale))

    def scaledadd(self, args: Ids, scale0: float = 1.0, scale1: float = 1.0, debugContext: Name = "") -> str:
        return self._one("ScaledAdd", args, (2, 4), debugContext, scale0=float(scale0), scale1=float(scale1))

    def incrementmod(self, args: Ids, increment: float, modulus: float, debugContext: Name = "") -> str:
        return self._one("IncrementMod", args, 1, debugContext, increment=float(increment), modulus=float(modulus))

    def groupnormalization(
        self, args: Ids, num_groups: int, epsilon: float = 1e-5, debugContext: Name = ""
    ) -> list[str]:
        return self._add("GroupNormalization", args, 3, debugContext, 3, num_groups=num_groups, epsilon=float(epsilon))

    def batchnormalization(
        self, args: Ids, num_outputs: int, epsilon: float = 1e-5, momentum: float = 0.9, debugContext: Name = ""
    ) -> list[str]:
        attributes = {"epsilon": float(epsilon), "momentum": float(momentum)}
        return self._add("BatchNormalization", args, 5, debugContext, num_outputs, **attributes)

    def normalize_image(self, args: Ids, scale: float = 1.0, debugContext: Name = "") -> str:
        return self._one("NormalizeImage", args, 3, debugContext, scale=float(scale))

    def lstm(self, args: Ids, outputFullSequence: int = 1, debugContext: Name = "") -> list[str]:
        return self._add("LSTM", args, (2, 5), debugContext, 2, outputFullSequence=int(outputFullSequence))

    def shapeddropout(self, args: Ids, shape: Ints, ratio: float = 0.5, debugContext: Name = "") -> str:
        return self._one("ShapedDropout", args, 1, debugContext, shape=_ints(shape), ratio=float(ratio))

    def splinebasis(self, args: Ids, degree: int = 1, debugContext: Name = "") -> list[str]:
        return self._add("SplineBasis", args, 3, debugContext, 2, degree=degree)

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Ints] = (),
        inDilations: Sequence[Ints] = (),
        pads: Sequence[Ints] = (),
        outPads: Sequence[Ints] = (),
        strides: Sequence[Ints] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        enableConvDithering: Ints = (),
        debugContext: Name = "",
    ) -> list[str]:
        """The convolutions run one after another, each on all tiles, whatever the plan type."""
        if any(step != 1 for steps in inDilations for step in steps) or any(map(any, outPads)):
            raise popart_exception("multiconv's inDilations and outPads are not supported: use convtranspose and pad.")
        if planType not in (None, "serial", "parallel"):
            raise popart_exception(f"Unknown multiconv planType '{planType}'. Choose from serial and parallel.")
        per_conv: dict[str, Sequence[Any]] = {
            "dilations": [*map(_ints, dilations)],
            "pads": [*map(_ints, pads)],
            "strides": [*map(_ints, strides)],
            "__available_memory": [*map(memory_proportion, availableMemoryProportions)],
            "__partials_type": [*map(partials_type, partialsTypes)],
        }
        for key, values in per_conv.items():
            if values and len(values) != len(args):
                raise popart_exception(
                    f"For MultiConvOp, number of {key.strip('_')} parameter sets ({len(values)}) "
                    f"does not match the number of input sets ({len(args)})"
                )
        outputs = []
        for index, inputs in enumerate(args):
            check_inputs(f"{GRAPHCORE_DOMAIN}.MultiConv:1", inputs, 2, 3)
            attributes = {key: values[index] for key, values in per_conv.items() if values}
            data, weights = map(self._draft.scope.shape, inputs[:2])
            attributes["group"] = data[1] // weights[1] if data and weights else 1
            outputs += self._draft.add_node("Conv", inputs, attributes, name=debugContext)
        return outputs

    # Moving and choosing elements

    def init(
        self,
        shape: Ints,
        data_type: DataType,
        init_type: InitType,
        batch_axis: int | Name = -1,
        debugContext: Name = "",
    ) -> str:
        name = debugContext if isinstance(batch_axis, int) else batch_axis
        element = onnx_type(DataType(data_type))
        return self._one("Init", [], 0, name, shape=_ints(shape), data_type=element, init_type=int(init_type))

    def reshape(self, args: str | Ids, shape: Ints, debugContext: Name = "") -> str:
        inputs = [args] if isinstance(args, str) else list(args)
        inputs.append(self._draft.add_constant(np.array(shape, np.int64)))
        return AiOnnx(self._draft, self._draft.effective_opset).reshape(inputs, debugContext)

    def depthtospace(self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Name = "") -> str:
        return self._one("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)

    def reverse(self, args: Ids, dimensions: Ints, debugContext: Name = "") -> str:
        return self._one("Reverse", args, 1, debugContext, dimensions=_ints(dimensions))

    def slice(self, args: Ids, ends: Ints, starts: Ints, axes: Ints = (), debugContext: Name = "") -> str:
        return self._one("Slice", args, 1, debugContext, ends=_ints(ends), starts=_ints(starts), axes=_ints(axes))

    def subsample(self, args: Ids, strides: Ints, debugContext: Name = "") -> str:
        if any(stride <= 0 for stride in strides):
            raise popart_exception("Strides invalid. 0 stride at index " + str([s <= 0 for s in strides].index(True)))
        return self._one("Subsample", args, 1, debugContext, strides=_ints(strides))

    def dynamicslice(self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Name = "") -> str:
        window = {"axes": _ints(axes), "sizes": _ints(sizes), "noOverlap": int(noOverlap)}
        return self._one("DynamicSlice", args, (2, 3), debugContext, **window)

    def dynamicupdate(self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Name = "") -> str:
        window = {"axes": _ints(axes), "sizes": _ints(sizes), "noOverlap": int(noOverlap)}
        return self._one("DynamicUpdate", args, 3, debugContext, **window)

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Name = "") -> str:
        return self._one("DynamicAdd", args, 3, debugContext, axes=_ints(axes), sizes=_ints(sizes))

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Name = "") -> str:
        return self._one("DynamicZero", args, 2, debugContext, axes=_ints(axes), sizes=_ints(sizes))

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Name = "") -> str:
        return self._one("SequenceSlice", args, 5, debugContext, zeroUnused=int(zeroUnused))

    def groupedgather(self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: Name = "") -> str:
        return self._one("GroupedGather", args, 2, debugContext, axis=axis, group_size=group_size)

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: Name = "",
    ) -> str:
        return self.groupedscatterreduce(args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext)

    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Name = "",
    ) -> str:
        attributes = {"axis_size": axis_size, "axis": axis, "reduction": _reduction(reduction)}
        attributes |= {"group_size": group_size, "enable_index_broadcast": int(enable_index_broadcast)}
        return self._one("ScatterReduce", args, (2, 3), debugContext, **attributes)

    def sort(
        self, args: Ids, axis: int = -1, descending: int = 0, stable: int = 0, debugContext: Name = ""
    ) -> list[str]:
        return self._add("Sort", args, 1, debugContext, 2, axis=axis, descending=int(descending), stable=int(stable))

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: Name = ""
    ) -> list[str]:
        return self._add("ReduceMedian", args, 1, debugContext, 2, axes=_ints(axes), keepdims=int(keepdims))

    def bucketize(self, args: Ids, right: int = 0, debugContext: Name = "") -> str:
        return self._one("Bucketize", args, 2, debugContext, right=int(right))

    def tensorremap(self, args: Ids, remap_type: int = 0, debugPrefix: Name = "") -> str:
        return self._one("TensorRemap", args, (1, 2), debugPrefix, remap_type=int(remap_type))

    # Subgraphs and side effects

    def call(
        self, args: Ids, num_outputs: int, callee: Any, debugName: Name = "", debugContext: Name = ""
    ) -> list[str]:
        graph = subgraph_of(callee, len(args))
        for role, given, taken in (
            ("inputs", len(args), len(graph.input)),
            ("outputs", num_outputs, len(graph.output)),
        ):
            if given != taken:
                raise popart_exception(
                    f"For CallOp '{debugName or debugContext}', number of {role} ({given}) "
                    f"does not match that of the callee ({taken})"
                )
        return self._add("Call", args, (0, _MANY), debugName or debugContext, num_outputs, callee=graph)

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Ints,
        resultSize: int,
        callbackBatchSize: int,
        callback: Any,
        debugName: Name = "",
    ) -> str:
        sizes = {"resultSize": resultSize, "callbackBatchSize": callbackBatchSize}
        graph = subgraph_of(callback, len(maxSequenceLengths))
        inputs, lengths = 3 * len(maxSequenceLengths) + 2, _ints(maxSequenceLengths)
        return self._one(
            "PackedDataBlock", args, inputs, debugName, maxSequenceLengths=lengths, callback=graph, **sizes
        )

    def abort(self, args: Ids = (), debugContext: Name = "") -> None:
        self._add("Abort", args, (0, 1), debugContext, 0)

    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: Name = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str:
        layout = {"summariseThreshold": summariseThreshold, "edgeItems": edgeItems, "maxLineWidth": maxLineWidth}
        numbers = {"digits": digits, "floatFormat": int(floatFormat), "print_gradient": int(print_gradient)}
        marks = {"title": title, "separator": separator, "openBracket": openBracket, "closeBracket": closeBracket}
        return self._one("PrintTensor", args, 1, debugContext, **layout, **numbers, **marks)
