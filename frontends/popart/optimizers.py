"""PopART's optimisers: records of hyperparameters, each a default with overrides for single weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from popart.debug_context import Name
from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.exceptions import popart_exception

Values = Mapping[str, Any]


@dataclass(frozen=True)
class OptimizerValue:
    value: float = 0.0
    constant: bool = True

    @classmethod
    def of(cls, key: str, given: Any) -> "OptimizerValue":
        if isinstance(given, OptimizerValue):
            return given
        if not isinstance(given, Sequence) or len(given) != 2:
            raise popart_exception(f"The optimizer value '{key}' must be a pair (number, isConst), not {given!r}.")
        return cls(float(given[0]), bool(given[1]))

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.constant


@dataclass
class OptimizerValueMap:
    default: OptimizerValue
    specifics: dict[str, OptimizerValue] = field(default_factory=dict)

    def getDefault(self) -> OptimizerValue:
        return self.default

    def get(self, tensorId: str) -> OptimizerValue:
        return self.specifics.get(tensorId, self.default)


@dataclass
class ClipNormSettings:
    weightIds: list[str] | None  # None means all weights.
    maxNorm: float

    @classmethod
    def clipWeights(cls, weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        return cls(list(weightIds), maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> "ClipNormSettings":
        return cls(None, maxNorm)


def _getter(name: str) -> Any:
    return lambda optimizer: optimizer.hyperparameters[name]


class Optimizer:
    DEFAULTS: ClassVar[dict[str, float]] = {}

    def __init__(self, values: Values, clip_norm_settings: Iterable[ClipNormSettings] = ()) -> None:
        keys = {f"default{name[0].upper()}{name[1:]}": name for name in self.DEFAULTS}
        given = self._checked(values, [*keys, "lossScaling"])
        self.loss_scaling = given.get("lossScaling", OptimizerValue(1.0))
        self.clip_norm_settings = list(clip_norm_settings)
        self.hyperparameters = {
            name: OptimizerValueMap(given.get(key, OptimizerValue(self.DEFAULTS[name]))) for key, name in keys.items()
        }

    def _checked(self, values: Values, keys: list[str]) -> dict[str, OptimizerValue]:
        checked = {key: OptimizerValue.of(key, value) for key, value in values.items()}
        for key, value in checked.items():
            if key not in keys:
                raise popart_exception(f"Invalid key, {key}, in {type(self).__name__}. Permitted keys are {keys}")
            if value.val() < 0:
                raise popart_exception(f"Negative {key} ({value.val()}) in {type(self).__name__} is not supported")
        return checked

    def insertSpecific(self, tensorId: str, values: Values) -> None:
        for name, value in self._checked(values, list(self.DEFAULTS)).items():
            self.hyperparameters[name].specifics[tensorId] = value

    def getLossScalingVal(self) -> float:
        return self.loss_scaling.val()

    def lossScaling(self) -> OptimizerValue:
        return self.loss_scaling

    learningRates = _getter("learningRate")
    weightDecays = _getter("weightDecay")


class SGD(Optimizer):
    DEFAULTS: ClassVar = {"learningRate": 0.1, "weightDecay": 0, "momentum": 0, "dampening": 0, "velocityScaling": 1}

    def __init__(
        self,
        values: Values | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: Name = "",
    ) -> None:
        values = dict(values or {})
        nesterov = OptimizerValue.of("nesterov", values.pop("nesterov", (False, True)))
        super().__init__(values, clip_norm_settings)
        self.hyperparameters["nesterov"] = OptimizerValueMap(nesterov)
        self.accumulator_and_momentum = accumulatorAndMomentum
        self.state_types = (accumType, accl1Type)

    def insertSpecific(self, tensorId: str, values: Values) -> None:
        super().insertSpecific(tensorId, {key: value for key, value in values.items() if key != "nesterov"})
        if "nesterov" in values:
            self.hyperparameters["nesterov"].specifics[tensorId] = OptimizerValue.of("nesterov", values["nesterov"])

    momentums = _getter("momentum")
    dampenings = _getter("dampening")
    velocityScalings = _getter("velocityScaling")
    nesterovs = _getter("nesterov")


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Name = "",
    ) -> None:
        super().__init__(values, clip_norm_settings)
        self.mode = mode
        self.weight_decay_mode = weight_decay_mode
        self.state_types = (accum_type, accl1_type, accl2_type)
        self.scaled_optimizer_state = scaled_optimizer_state

    beta1s = _getter("beta1")
    beta2s = _getter("beta2")
    epss = _getter("eps")
    maxWeightNorms = _getter("maxWeightNorm")


class Adaptive(Optimizer):
    DEFAULTS: ClassVar = {"learningRate": 0.01, "weightDecay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}

    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: Name = "",
    ) -> None:
        super().__init__(values)
        self.mode = mode
        self.weight_decay_mode = weight_decay_mode
        self.state_types = (accum_type, accl1_type, accl2_type, accl3_type)
        self.rmsprop_tf_variant = rmsprop_tf_variant

    alphas = _getter("alpha")
    momentums = _getter("momentum")
    epss = _getter("eps")
