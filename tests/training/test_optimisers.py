"""Ten steps of each optimiser against torch's, or against the formulas where torch has none."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import optim

import ipusim
from oracles import Net, assert_match
from training.twins import cnn, mlp, transformer

STEPS = 10
TORCH_NAMES = {"learning_rate": "lr", "epsilon": "eps", "centred": "centered", "maximise": "maximize"}
CASES = [
    (optim.SGD, {"learning_rate": 0.05}),
    (optim.SGD, {"learning_rate": 0.05, "weight_decay": 0.1, "dampening": 0.5}),
    (optim.SGD, {"learning_rate": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"learning_rate": 0.02, "momentum": 0.8, "nesterov": True}),
    (optim.Adam, {}),
    (optim.Adam, {"learning_rate": 0.01, "weight_decay": 0.1, "amsgrad": True, "maximise": True, "epsilon": 1e-3}),
    (optim.AdamW, {"learning_rate": 0.01}),
    (optim.Adamax, {"weight_decay": 0.1}),
    (optim.RMSprop, {"learning_rate": 0.001}),
    (optim.RMSprop, {"learning_rate": 0.002, "momentum": 0.7, "centred": True, "alpha": 0.9, "weight_decay": 0.1}),
    (optim.Adagrad, {"weight_decay": 0.1}),
    (optim.Adadelta, {}),
]
IDS = ["-".join([kind.__name__, *settings]) for kind, settings in CASES]


def both_ways(twin, kind, settings, tile_exact=False, **more):
    batches = twin.batches(STEPS)
    in_torch = partial(kind, **{TORCH_NAMES.get(name, name): value for name, value in settings.items()})
    step = twin.compile({"optimiser": kind.__name__.lower(), **settings, **more}, iterations=STEPS)
    step.run(batches, tile_exact=tile_exact)
    assert_same_changes(twin, twin.weights_of(step), twin.train_in_torch(in_torch, batches))


def assert_same_changes(twin, actual, expected):
    """Ten steps move the weights little, so their changes are compared as well."""
    assert_match(actual, expected)
    assert_match(*({name: x - twin.start[name] for name, x in each.items()} for each in (actual, expected)), 5e-3)


@pytest.mark.parametrize("model", [cnn, transformer])
@pytest.mark.parametrize(("kind", "settings"), CASES, ids=IDS)
def test_matches_torch(model, kind, settings):
    both_ways(model(), kind, settings)


@pytest.mark.parametrize(("kind", "settings"), CASES, ids=IDS)
def test_scaling_changes_nothing_and_updates_hold_on_the_tiles(kind, settings):
    both_ways(mlp((9, 17, 5)), kind, settings, tile_exact=True, loss_scaling=256, state_scaling=8)


class ByFormula(optim.Optimizer):
    def __init__(self, weights, formula):
        super().__init__(weights, {})
        self.formula = formula

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.formula(weight, weight.grad, self.state[weight])


def lamb(weight, gradient, state, corrected=True, largest_norm=np.inf):
    """Algorithm 2 of You et al. (2020)."""
    state["t"] = state.get("t", 0) + 1
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * gradient**2
    m, v = (state[key] / (1 - beta ** state["t"] * corrected) for key, beta in (("m", 0.9), ("v", 0.999)))
    direction = m / (v.sqrt() + 1e-6) + 0.01 * weight
    return 0.01 * min(weight.norm(), largest_norm) / direction.norm() * direction


def always_dampened(weight, gradient, state):
    state["v"] = 0.9 * state.get("v", 0) + 0.7 * (gradient + 0.1 * weight)
    return 0.01 * state["v"]


def tensorflow_rmsprop(weight, gradient, state):
    state["v"] = 0.99 * state.get("v", 1) + 0.01 * gradient**2
    state["m"] = 0.5 * state.get("m", 0) + 0.01 * gradient / (state["v"] + 0.1).sqrt()
    return state["m"]


@pytest.mark.parametrize("model", [cnn, transformer])
@pytest.mark.parametrize(
    ("train", "formula"),
    [
        ({"optimiser": "lamb"}, lamb),
        (
            {"optimiser": "lamb", "bias_correction": False, "max_weight_norm": 2},
            partial(lamb, corrected=False, largest_norm=2),
        ),
        ({"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "always_dampen": True}, always_dampened),
        ({"optimiser": "rmsprop", "tensorflow_variant": True, "momentum": 0.5, "epsilon": 0.1}, tensorflow_rmsprop),
    ],
)
def test_matches_the_formulas(model, train, formula):
    twin = model()
    step, batches = twin.compile({"learning_rate": 0.01, **train}, iterations=STEPS), twin.batches(STEPS)
    step.run(batches)
    assert_same_changes(twin, twin.weights_of(step), twin.train_in_torch(partial(ByFormula, formula=formula), batches))


def test_lamb_moves_a_weight_of_zeros():
    net = Net()
    net.op("Add", net.input(4), net.constant(np.zeros(4, "f4")))
    step = ipusim.compile(net.model(), "tiny", train="lamb:learning_rate=0.5")
    step.run(net.feeds)
    assert_match({"w": step.variables["w0"]}, {"w": -0.5 * np.sign(net.feeds["x0"])})


@pytest.mark.parametrize("max_norm", [0.05, 100])
def test_clipping(max_norm):
    twin = transformer()
    train = {"learning_rate": 0.3, "max_gradient_norm": max_norm, "loss_scaling": 64}
    step, batches = twin.compile(train, iterations=STEPS), twin.batches(STEPS)
    step.run(batches)

    def clip(_, optimiser):
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_norm)

    assert_same_changes(twin, twin.weights_of(step), twin.train_in_torch(partial(optim.SGD, lr=0.3), batches, clip))


def test_groups_and_a_schedule_need_no_new_compilation():
    twin = mlp()
    batches, slow = twin.batches(STEPS), twin.trained[:3]
    step = twin.compile({"momentum": 0.5, "adjustable": ["weight_decay", "loss_scaling"]})

    def schedule(number, optimiser):
        first, rest = optimiser.param_groups
        first["lr"], rest["lr"], rest["weight_decay"] = 0.01, 0.1 * 0.8**number, 0.02 * number
        step.training.set(
            learning_rate=rest["lr"],
            weight_decay=rest["weight_decay"],
            groups=[{"weights": slow, "learning_rate": first["lr"], "weight_decay": 0}],
            loss_scaling=2**number,
            state_scaling=1 + number,
        )
        step.run({name: values[number] for name, values in batches.items()})

    expected = twin.train_in_torch(
        lambda weights: optim.SGD([{"params": weights[:3]}, {"params": weights[3:]}], momentum=0.5), batches, schedule
    )
    assert_same_changes(twin, twin.weights_of(step), expected)


def test_half_weights_move_by_small_steps_only_with_stochastic_rounding():
    """Each step is a twentieth of the spacing of halves."""
    net = Net(dtype=np.float16)
    loss = net.op("Mul", net.feed(np.ones(2000, "f2")), net.constant(np.full(2000, 1.5, "f2")))

    def mean_change(stochastic):
        train = {"loss": loss, "learning_rate": 2**-10 / 20}
        step = ipusim.compile(net.model(), "tiny", train=train, stochastic_rounding=stochastic, iterations=40)
        step.run({"x0": np.ones((40, 2000), "f2")})
        return step.variables["w0"].astype(float).mean() - 1.5

    assert mean_change(False) == 0
    assert mean_change(True) == pytest.approx(-2 * 2**-10, rel=0.1)


@pytest.mark.parametrize("train", [{"momentum": 0.9, "learning_rate": 0.05}, {"optimiser": "adam", "epsilon": 1e-3}])
def test_training_in_half_follows_float(train):
    twin, results = transformer(), []
    for precision in "fp32", "fp16":
        step = twin.compile(train | {"loss_scaling": 128}, iterations=STEPS, precision=precision)
        step.run(twin.batches(STEPS))
        results.append(twin.weights_of(step))
    assert_match(*results, 1e-2)
