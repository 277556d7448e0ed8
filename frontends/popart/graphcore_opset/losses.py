"""The losses of `builder.aiGraphcore`."""

from popart.debug_context import Name
from popart.enums import ReductionType
from popart.graphcore_opset.base import Family, Ids, reduction_name
from popart.tensor_info import onnx_type


class Losses(Family):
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
        return self._one("L1", args, 1, debugContext, reduction=reduction_name(reduction), **{"lambda": float(weight)})

    def identityloss(self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Name = "") -> str:
        return self._one("IdentityLoss", args, 1, debugContext, reduction=reduction_name(reduction))

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Name = "",
    ) -> str:
        attributes = {"ignoreIndex": ignoreIndex, "inputIsLogProbability": int(inputIsLogProbability)}
        return self._one("Nll", args, 2, debugContext, reduction=reduction_name(reduction), **attributes)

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
        return self._one("Ctc", args, 4, debugContext, reduction=reduction_name(reduction), **attributes)

    def ctcbeamsearchdecoder(
        self, args: Ids, blank: int = 0, beam_width: int = 100, top_paths: int = 1, debug_context: Name = ""
    ) -> list[str]:
        attributes = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
        return self._add("CtcBeamSearchDecoder", args, 2, debug_context, 3, **attributes)
