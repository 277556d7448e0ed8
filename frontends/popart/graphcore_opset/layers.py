"""The arithmetic and the layers of `builder.aiGraphcore`."""

from collections.abc import Sequence
from typing import Any

from popart.debug_context import Name
from popart.exceptions import popart_exception
from popart.graph_draft import check_inputs
from popart.graphcore_opset.base import Family, Ids, Ints, ints, plain
from popart.shapes import GRAPHCORE_DOMAIN
from popart.translation import memory_proportion, partials_type


class Layers(Family):
    detach = plain("Detach")
    nop = plain("Nop")
    gelu = plain("Gelu")
    geluerf = plain("GeluErf")
    swish = plain("Swish")
    expm1 = plain("Expm1")
    log1p = plain("Log1p")
    round = plain("Round")
    nearbyint = plain("NearbyInt")
    atan2 = plain("Atan2", 2)
    fmod = plain("Fmod", 2)
    remainder = plain("Remainder", 2)
    bitwisenot = plain("BitwiseNot")
    bitwiseand = plain("BitwiseAnd", 2)
    bitwiseor = plain("BitwiseOr", 2)
    bitwisexor = plain("BitwiseXor", 2)
    bitwisexnor = plain("BitwiseXnor", 2)
    copyvarupdate = plain("CopyVarUpdate", 2)
    splineweighting = plain("SplineWeighting", 4)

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
        return self._one("ShapedDropout", args, 1, debugContext, shape=ints(shape), ratio=float(ratio))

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
            "dilations": [*map(ints, dilations)],
            "pads": [*map(ints, pads)],
            "strides": [*map(ints, strides)],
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
