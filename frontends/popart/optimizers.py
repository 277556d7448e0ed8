"""PopART's optimisers, each as settings of one of the compiler's. docs/popart.md gives the formulas."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from ipucompiler.training.settings import DEFAULTS
from popart.debug_context import Name
from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.exceptions import popart_exception
from popart.hyperparameters import ClipNormSettings, OptimizerValue, OptimizerValueMap

Values = Mapping[str, Any]
Clips = Iterable[ClipNormSettings]

_STATE_TYPES = {DataType.UNDEFINED: "weight", DataType.FLOAT: "float", DataType.FLOAT16: "half"}
_OPS_ONLY_IF_USED = ("weight_decay", "momentum", "dampening")


class Key(NamedTuple):
    native: str
    """The compiler's name for the hyperparameter."""
    default: float


def _getter(name: str) -> Any:
    return lambda optimizer: optimizer.hyperparameters[name]


def _default_key(name: str) -> str:
    return name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}"


class Optimizer:
    KEYS: ClassVar[dict[str, Key]] = {}

    def __init__(self, values: Values, clips: Clips, state_types: Iterable[DataType], **form: Any) -> None:
        """`form` holds the compiler's settings that choose the ops, and `state_types` starts with the accumulator's."""
        given = self._checked(values, [*map(_default_key, self.KEYS), "lossScaling"])
        self.loss_scaling = given.get("lossScaling", OptimizerValue(1.0))
        self.clip_norm_settings = list(clips)
        self.hyperparameters = {
            name: OptimizerValueMap(given.get(_default_key(name), OptimizerValue(key.default)))
            for name, key in self.KEYS.items()
        }
        self._form = form
        for role, kind in zip(("accumulator", "first_moment", "second_moment"), state_types, strict=False):
            if kind not in _STATE_TYPES:
                raise popart_exception(f"An optimizer's state is FLOAT, FLOAT16 or UNDEFINED, not {kind}.")
            self._form[f"{role}_type"] = _STATE_TYPES[kind]

    def _checked(self, values: Values, keys: list[str]) -> dict[str, OptimizerValue]:
        checked, kind = {key: OptimizerValue.of(key, value) for key, value in values.items()}, self._kind
        for key, value in checked.items():
            if key not in keys:
                raise popart_exception(f"Invalid key, {key}, in {kind}. Permitted keys are {keys}")
            if value.val() < 0:
                raise popart_exception(f"Negative {key} ({value.val()}) in {kind} is not supported")
            if key.endswith("earningRate") and value == OptimizerValue(0):
                raise popart_exception(f"Constant, zero learning rate in {kind}. To start at zero, pass (0, False).")
        return checked

    @property
    def _kind(self) -> str:
        return type(self).__name__.removeprefix("Const")

    def insertSpecific(self, tensorId: str, values: Values) -> None:
        for name, value in self._checked(values, list(self.KEYS)).items():
            self.hyperparameters[name].specifics[tensorId] = value

    def hasSpecific(self, tensorId: str | None = None) -> bool:
        named = {name for values in self.hyperparameters.values() for name in values.specifics}
        return bool(named) if tensorId is None else tensorId in named

    def getLossScalingVal(self) -> float:
        return self.loss_scaling.val()

    def lossScaling(self) -> OptimizerValue:
        return self.loss_scaling

    learningRates = _getter("learningRate")
    weightDecays = _getter("weightDecay")

    def native_settings(self, weights: Iterable[str]) -> dict[str, Any]:
        """The keys of `ipusim.compile`'s `train` that depend on the optimiser."""
        known = (*DEFAULTS[self._form["optimiser"]], "weight_decay", "state_scaling")
        used = {key.native: self.hyperparameters[name] for name, key in self.KEYS.items() if key.native in known}

        def values(weight: str | None) -> dict[str, float]:
            return {native: each.get(weight).val() for native, each in used.items()}

        adjustable = [name for name in _OPS_ONLY_IF_USED if name in used and used[name].can_change]
        return (
            self._form
            | values(None)
            | {
                "loss_scaling": self.loss_scaling.val(),
                "groups": [{"weights": [name], **values(name)} for name in weights if self.hasSpecific(name)],
                "adjustable": adjustable + ["loss_scaling"] * (not self.loss_scaling.isConst()),
                "clips": [{"weights": clip.weightIds, "max_norm": clip.maxNorm} for clip in self.clip_norm_settings],
            }
        )

    def state_prefixes(self) -> dict[str, str]:
        """The prefix of PopART's tensor for each kind of the compiler's state."""
        raise NotImplementedError

    def check_replacement(self, new: "Optimizer", weights: Iterable[str]) -> None:
        for fault in self._differences(new, list(weights)):
            raise popart_exception(f"New optimizer is not a valid replacement. {fault}")

    def _differences(self, new: "Optimizer", weights: list[str]) -> Iterable[str]:
        if self._kind != new._kind:
            yield f"Optimizers are not of the same type: the session has {self._kind}, and is given {new._kind}."
        for name in (name for name, value in self._form.items() if new._form.get(name) != value):
            yield f"Its {name} is {new._form.get(name)!r}, and the session was compiled for {self._form[name]!r}."
        pairs = {"lossScaling": (self.loss_scaling, new.loss_scaling)}
        for name, old in self.hyperparameters.items():
            pairs |= {f"{name} of '{x}'": (old.get(x), new.hyperparameters[name].get(x)) for x in weights}
        for name, (before, after) in pairs.items():
            if not before.can_become(after):
                yield f"The {name} cannot change from {before} to {after}: both must have isConst False."


class SGD(Optimizer):
    KEYS: ClassVar = {
        "learningRate": Key("learning_rate", 0.1),
        "weightDecay": Key("weight_decay", 0),
        "momentum": Key("momentum", 0),
        "dampening": Key("dampening", 0),
        "velocityScaling": Key("state_scaling", 1),
        "nesterov": Key("nesterov", False),
    }

    def __init__(
        self,
        values: Values | None = None,
        clip_norm_settings: Clips = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: Name = "",
    ) -> None:
        combined = accumulatorAndMomentum is SGDAccumulatorAndMomentum.Combined
        form = {"optimiser": "sgd", "always_dampen": True, "combine_accumulator": combined}
        super().__init__(values or {}, clip_norm_settings, (accumType, accl1Type), **form)

    def state_prefixes(self) -> dict[str, str]:
        prefix = "Accl___" if self._form["combine_accumulator"] else "Accl1___"
        return {"CombinedMomentum": prefix, "Momentum": prefix}

    momentums = _getter("momentum")
    dampenings = _getter("dampening")
    velocityScalings = _getter("velocityScaling")
    nesterovs = _getter("nesterov")


class ConstSGD(SGD):
    def __init__(
        self, learning_rate: float, weight_decay: float = 0.0, loss_scaling: float = 1.0, clip_norm_settings: Clips = ()
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    KEYS: ClassVar = {
        "learningRate": Key("learning_rate", 0.1),
        "weightDecay": Key("weight_decay", 0),
        "beta1": Key("beta1", 0.9),
        "beta2": Key("beta2", 0.999),
        "eps": Key("epsilon", 1e-6),
        "maxWeightNorm": Key("max_weight_norm", 10),
    }
    _FORMS: ClassVar[dict[AdamMode, dict[str, Any]]] = {
        AdamMode.Adam: {"optimiser": "adam", "bias_correction": True},
        AdamMode.AdamNoBias: {"optimiser": "adam", "bias_correction": False},
        AdamMode.AdaMax: {"optimiser": "adamax", "tensorflow_variant": True},
        AdamMode.Lamb: {"optimiser": "lamb", "bias_correction": True},
        AdamMode.LambNoBias: {"optimiser": "lamb", "bias_correction": False},
    }

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Clips = (),
        scaled_optimizer_state: bool = False,
        debugContext: Name = "",
    ) -> None:
        form = self._FORMS[mode] | {"decoupled_decay": weight_decay_mode is WeightDecayMode.Decay}
        super().__init__(values, clip_norm_settings, (accum_type, accl1_type, accl2_type), **form)
        self._scales_state = scaled_optimizer_state

    def native_settings(self, weights: Iterable[str]) -> dict[str, Any]:
        return super().native_settings(weights) | {
            "state_scaling": self.loss_scaling.val() if self._scales_state else 1
        }

    def state_prefixes(self) -> dict[str, str]:
        return {"FirstMoment": "Accl1___", "SecondMoment": "Accl2___"}

    beta1s = _getter("beta1")
    beta2s = _getter("beta2")
    epss = _getter("eps")
    maxWeightNorms = _getter("maxWeightNorm")


class Adaptive(Optimizer):
    KEYS: ClassVar = {
        "learningRate": Key("learning_rate", 0.01),
        "weightDecay": Key("weight_decay", 0),
        "alpha": Key("alpha", 0.99),
        "momentum": Key("momentum", 0),
        "eps": Key("epsilon", 1e-6),
    }
    _FORMS: ClassVar[dict[AdaptiveMode, dict[str, Any]]] = {
        AdaptiveMode.AdaGrad: {"optimiser": "adagrad"},
        AdaptiveMode.RMSProp: {"optimiser": "rmsprop", "centred": False},
        AdaptiveMode.CenteredRMSProp: {"optimiser": "rmsprop", "centred": True},
        AdaptiveMode.AdaDelta: {"optimiser": "adadelta"},
    }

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
        form = self._FORMS[mode] | {"decoupled_decay": weight_decay_mode is WeightDecayMode.Decay}
        if form["optimiser"] == "rmsprop":
            form["tensorflow_variant"] = rmsprop_tf_variant
        elif rmsprop_tf_variant:
            raise popart_exception("The rmsprop_tf_variant parameter is only valid with RMSProp and CenteredRMSProp.")
        # The compiler keeps the mean gradient and the momentum in one type, and the squares in another.
        first_moment = accl2_type if mode is AdaptiveMode.CenteredRMSProp else accl3_type
        super().__init__(values, (), (accum_type, first_moment, accl1_type), **form)

    def state_prefixes(self) -> dict[str, str]:
        return {
            "SecondMoment": "Accl1___",
            "FirstMoment": "Accl2___",
            "SquaredStep": "Accl2___",
            "Momentum": "Accl3___",
        }

    alphas = _getter("alpha")
    momentums = _getter("momentum")
    epss = _getter("eps")
