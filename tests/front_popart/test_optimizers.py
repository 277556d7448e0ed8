"""PopART's optimisers against torch, and against their formulas where torch has other ones."""

import numpy as np
import onnx
import pytest
import torch
from torch import optim

import popart
from front_popart.driving import new_session, prepared, read_weights, step
from front_popart.network import WEIGHTS, Network, assert_weights, data, gradients, torch_losses, torch_weights

Mode, Adaptive, L2 = popart.AdamMode, popart.AdaptiveMode, popart.WeightDecayMode.L2Regularization
SEPARATE = {"accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate}
NET, STEPS = Network(), 4


def values(constant=False, **numbers):
    keys = {
        name: name if name in ("lossScaling", "nesterov") else f"default{name[0].upper()}{name[1:]}" for name in numbers
    }
    return {keys[name]: (number, constant) for name, number in numbers.items()}


def trained(*optimizers, **options):
    """One step with each optimiser."""
    session = prepared(NET.builder, [], loss=NET.loss, optimizer=optimizers[0], **options)
    for seed, optimizer in enumerate(optimizers):
        session.updateOptimizerFromHost(optimizer)
        step(session, data(seed=seed))
    return read_weights(session, WEIGHTS)


def trained_by_torch(make, before_step=lambda weights: None):
    weights = torch_weights()
    optimizer = make(list(weights.values()))
    for seed in range(STEPS):
        optimizer.zero_grad()
        torch_losses(weights, data(seed=seed)).backward()
        before_step(weights)
        optimizer.step()
    return weights


def trained_by_formula(rule, start=lambda w: {}):
    """`rule(t, w, g, state)` gives the new weight."""
    weights = {name: value.astype(float) for name, value in WEIGHTS.items()}
    states = {name: start(value) for name, value in weights.items()}
    for t in range(STEPS):
        found = gradients(weights, data(seed=t))
        weights = {name: rule(t + 1, w, found[name].astype(float), states[name]) for name, w in weights.items()}
    return weights


COMMON = values(learningRate=0.05, weightDecay=0.1, lossScaling=8)
MOMENTUM = COMMON | values(momentum=0.8, velocityScaling=4)
TORCH = {"lr": 0.05, "weight_decay": 0.1}
ADAPTIVE = TORCH | {"eps": 1e-6}
AS_IN_TORCH = {
    "const": (popart.ConstSGD(0.05, 0.1, 8), optim.SGD, TORCH),
    "combined": (popart.SGD(MOMENTUM), optim.SGD, TORCH | {"momentum": 0.8}),
    "separate": (popart.SGD(MOMENTUM, **SEPARATE), optim.SGD, TORCH | {"momentum": 0.8}),
    "nesterov": (
        popart.SGD(MOMENTUM | values(True, nesterov=True)),
        optim.SGD,
        TORCH | {"momentum": 0.8, "nesterov": True},
    ),
    "adam": (popart.Adam(COMMON, weight_decay_mode=L2), optim.Adam, ADAPTIVE),
    "adamw": (popart.Adam(COMMON, scaled_optimizer_state=True), optim.AdamW, ADAPTIVE),
    "adagrad": (popart.Adaptive(COMMON, Adaptive.AdaGrad, L2), optim.Adagrad, ADAPTIVE),
    "adadelta": (
        popart.Adaptive(COMMON | values(eps=0.01), Adaptive.AdaDelta, L2),
        optim.Adadelta,
        TORCH | {"rho": 0.99, "eps": 0.01},
    ),
    "rmsprop": (
        popart.Adaptive(COMMON | values(momentum=0.5), weight_decay_mode=L2),
        optim.RMSprop,
        ADAPTIVE | {"momentum": 0.5},
    ),
    "centred": (popart.Adaptive(COMMON, Adaptive.CenteredRMSProp, L2), optim.RMSprop, ADAPTIVE | {"centered": True}),
}


@pytest.mark.parametrize(("optimizer", "kind", "settings"), AS_IN_TORCH.values(), ids=AS_IN_TORCH)
def test_against_torch(optimizer, kind, settings):
    assert_weights(trained(*[optimizer] * STEPS), trained_by_torch(lambda weights: kind(weights, **settings)), 1e-4)


SCHEDULE = [(0.3, 0.9, 0.2, 0.1, 2), (0.2, 0.5, 0.0, 0.3, 16), (0.0, 0.0, 0.5, 0.0, 1), (0.1, 0.7, 0.1, 0.2, 4)]


@pytest.mark.parametrize("combined", [True, False])
def test_sgd_follows_a_schedule(combined):
    """The combined form decays its velocity, and adds the weight decay, at the end of the step before."""

    def rule(t, w, g, state):
        rate, momentum, dampening, decay, _ = SCHEDULE[t - 1]
        if not combined or t == 1:
            state["v"] = momentum * state.get("v", 0) + (1 - dampening) * decay * w
        state["v"] = state["v"] + (1 - dampening) * g
        w = w - rate * state["v"]
        if combined:
            state["v"] = momentum * state["v"] + (1 - dampening) * decay * w
        return w

    names = ("learningRate", "momentum", "dampening", "weightDecay", "lossScaling")
    settings = [values(velocityScaling=3, **dict(zip(names, row, strict=True))) for row in SCHEDULE]
    found = trained(*(popart.SGD(each, **({} if combined else SEPARATE)) for each in settings))
    assert_weights(found, trained_by_formula(rule))


def test_sgd_without_momentum_is_dampened_too():
    optimizer = popart.SGD(values(True, learningRate=0.2, dampening=0.25, weightDecay=0.1))
    assert_weights(trained(*[optimizer] * STEPS), trained_by_formula(lambda t, w, g, _: w - 0.15 * (g + 0.1 * w)))


@pytest.mark.parametrize("mode", list(Mode))
def test_the_modes_of_adam(mode):
    def rule(t, w, g, state):
        m = state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
        if mode is Mode.AdaMax:
            root = state["v"] = np.maximum(0.9 * state.get("v", 0), abs(g))
        else:
            state["v"] = 0.9 * state.get("v", 0) + 0.1 * g * g
            root = np.sqrt(state["v"] / (1 if "NoBias" in mode.name else 1 - 0.9**t))
        x = m / (1 if "NoBias" in mode.name else 1 - 0.8**t) / (root + 0.01) + 0.1 * w
        return w - 0.05 * x * (min(np.linalg.norm(w), 2.5) / np.linalg.norm(x) if "Lamb" in mode.name else 1)

    optimizer = popart.Adam(COMMON | values(beta1=0.8, beta2=0.9, eps=0.01, maxWeightNorm=2.5), mode)
    assert_weights(trained(*[optimizer] * STEPS), trained_by_formula(rule))


@pytest.mark.parametrize(("mode", "tensorflow"), [*((mode, False) for mode in Adaptive), (Adaptive.RMSProp, True)])
def test_the_modes_of_adaptive_with_momentum_and_decay(mode, tensorflow):
    def rule(t, w, g, s):
        s["square"] = s["square"] + g * g if mode is Adaptive.AdaGrad else 0.9 * s["square"] + 0.1 * g * g
        s["mean"] = 0.9 * s["mean"] + 0.1 * g * (mode is Adaptive.CenteredRMSProp)
        x = g / (np.sqrt(s["square"] - s["mean"] ** 2) + 0.01)
        if mode is Adaptive.AdaDelta:
            x = g * np.sqrt(s["steps"] + 0.01) / np.sqrt(s["square"] + 0.01)
            s["steps"] = 0.9 * s["steps"] + 0.1 * x * x
        s["velocity"] = 0.5 * s["velocity"] + (g / np.sqrt(s["square"] + 0.01) if tensorflow else x)
        return w - 0.05 * (s["velocity"] + 0.1 * w)

    optimizer = popart.Adaptive(COMMON | values(alpha=0.9, eps=0.01, momentum=0.5), mode, rmsprop_tf_variant=tensorflow)
    expected = trained_by_formula(rule, lambda w: {"square": tensorflow, "mean": 0, "steps": 0, "velocity": 0})
    assert_weights(trained(*[optimizer] * STEPS), expected)


def test_single_weights_have_their_own_values():
    optimizer = popart.SGD(values(True, learningRate=0.1))
    optimizer.insertSpecific("w1", {"learningRate": (0.3, False), "momentum": (0.5, True)})
    rates = optimizer.learningRates()
    assert (rates.getDefault().val(), rates.getDefault().isConst(), rates.get("w1").val()) == (0.1, True, 0.3)
    expected = trained_by_torch(
        lambda w: optim.SGD([{"params": w[::2]}, {"params": w[1], "lr": 0.3, "momentum": 0.5}], 0.1)
    )
    assert_weights(trained(*[optimizer] * STEPS), expected)


@pytest.mark.parametrize("groups", [[None], [["w0", "w2"], ["w1"]]])
def test_clipping_by_norm(groups):
    def clip(weights):
        for names in groups:
            torch.nn.utils.clip_grad_norm_([weights[name] for name in names or weights], 0.05)

    settings = popart.ClipNormSettings
    clips = [settings(names, 0.05) if names else settings.clipAllWeights(0.05) for names in groups]
    expected = trained_by_torch(lambda weights: optim.SGD(weights, 0.5), clip)
    assert_weights(trained(*[popart.ConstSGD(0.5, 0, 16, clips)] * STEPS), expected)


@pytest.mark.parametrize(
    ("optimizer", "prefixes"),
    [
        (popart.SGD(MOMENTUM), "Accl"),
        (popart.SGD(MOMENTUM, **SEPARATE), "Accum Accl1"),
        (popart.Adam(COMMON, Mode.Lamb), "Accum Accl1 Accl2 Step"),
        (popart.Adaptive(COMMON | values(momentum=0.5), Adaptive.CenteredRMSProp), "Accum Accl1 Accl2 Accl3"),
    ],
)
@pytest.mark.parametrize("by_reset", [False, True])
def test_training_goes_on_from_a_saved_model(optimizer, prefixes, by_reset, tmp_path):
    settings = {"loss": NET.loss, "optimizer": optimizer, "enableGradientAccumulation": True, "accumulationFactor": 2}
    first, path = prepared(NET.builder, [], **settings), str(tmp_path / "checkpoints" / "model.onnx")
    step(first, data(2))
    first.modelToHost(path)
    onnx.checker.check_model(path, skip_opset_compatibility_check=True)
    saved = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    assert saved.keys() == {*WEIGHTS, *(f"{prefix}___{name}" for prefix in prefixes.split() for name in WEIGHTS)}
    assert saved["w0"].float_data == read_weights(first, ["w0"])["w0"].ravel().tolist()

    second = prepared(NET.builder if by_reset else popart.Builder(path), [], **settings)
    if by_reset:
        step(second, data(2, seed=5))
        second.resetHostWeights(path)
        second.weightsFromHost()
    for session in (first, second):
        step(session, data(2, seed=1))
    np.testing.assert_equal(read_weights(second, saved), read_weights(first, saved))


def test_the_host_scalars_can_be_anchored():
    rate = popart.reservedDefaultScaledLearningRate0Prefix() + "FLOAT"
    scale = popart.reservedLossScalingPrefix() + "FLOAT"
    session = prepared(NET.builder, [rate, scale], batches=2, loss=NET.loss, optimizer=popart.SGD(COMMON))
    session.updateOptimizerFromHost(popart.SGD(COMMON | values(learningRate=0.5, lossScaling=4)))
    np.testing.assert_equal(step(session, data(2)), {rate: [0.125, 0.125], scale: [4, 4]})


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (popart.Adam({}), "not of the same type: the session has SGD, and is given Adam"),
        (popart.ConstSGD(0.2), r"learningRate of 'w0' cannot change from \(0.1, True\) to \(0.2, True\)"),
        (popart.SGD(values(learningRate=0.1)), r"to \(0.1, False\)"),
        (popart.SGD({}, **SEPARATE), "combine_accumulator is False"),
        (popart.ConstSGD(0.1, clip_norm_settings=[popart.ClipNormSettings(["w0"], 1)]), "clipped together"),
        ({"defaultLearningRate": (0.1, True)}, "must be a popart.Optimizer"),
    ],
)
def test_a_bad_replacement_leaves_the_optimiser_as_it_was(replacement, message):
    session = prepared(NET.builder, [], loss=NET.loss)
    with pytest.raises(popart.popart_exception, match=message):
        session.updateOptimizerFromHost(replacement)
    step(session, data())
    expected = {name: WEIGHTS[name] - 0.1 * g for name, g in gradients(WEIGHTS, data()).items()}
    assert_weights(read_weights(session, WEIGHTS), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.Adaptive({"defaultBeta1": (0.9, True)}), "Invalid key, defaultBeta1"),
        (lambda: popart.SGD({"defaultLearningRate": 0.1}), "must be a pair"),
        (lambda: popart.ConstSGD(0), "^Constant, zero learning rate in SGD"),
        (lambda: popart.ConstSGD(0.1, -1), "^Negative defaultWeightDecay"),
        (lambda: popart.Adam({}, accl1_type=popart.DataType.INT32), "FLOAT, FLOAT16 or UNDEFINED"),
        (lambda: popart.Adam(values(beta1=1.5)), "beta1"),
        (lambda: popart.ConstSGD(0.1, clip_norm_settings=[popart.ClipNormSettings(["w9"], 1)]), "'w9' is not among"),
    ],
)
def test_bad_optimisers(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        new_session(NET.builder, [], loss=NET.loss, optimizer=make())
