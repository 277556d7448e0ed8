"""Each optimiser's formulas, as fused ops. A rule gives the new value of one weight.

`h` stands for the weight's hyperparameters. Formulas over it are worked out by the host.
"""

import math
from collections.abc import Callable

from ipucompiler.arithmetic import NEAREST
from ipucompiler.formats import widened
from ipucompiler.graph import Tensor
from ipucompiler.training.settings import Values
from ipucompiler.training.step import Formula
from ipucompiler.training.weight_update import WeightUpdate


def _kept_share(h: Values) -> float:
    return 1 - h.learning_rate * h.weight_decay * h.decoupled_decay


def _descend(u: WeightUpdate, direction: Tensor, rate: Formula) -> Tensor:
    if u.fixed("decoupled_decay") and u.uses("weight_decay"):
        return u.op("Blend", u.weight, direction, _kept_share, lambda h: -rate(h))
    return u.op("ScaledAdd", u.weight, direction, lambda h: -rate(h))


def _decayed_gradient(u: WeightUpdate) -> tuple[Tensor, Formula]:
    """The gradient with any L2 term, and the factor that makes it `state_scaling` times its true value."""
    if u.fixed("decoupled_decay") or not u.uses("weight_decay"):
        return u.gradient, _unscaling
    return u.op("Blend", u.gradient, u.weight, _unscaling, _l2_rate, to=widened(u.weight.dtype)), lambda h: 1


def _l2_rate(h: Values) -> float:
    return h.weight_decay * h.state_scaling


def _unscaling(h: Values) -> float:
    return (-1 if h.maximise else 1) * h.state_scaling / h.loss_scaling


def _moving_average(u: WeightUpdate, x: Tensor, factor: Formula, decay: Formula) -> Tensor:
    mean = u.state("FirstMoment", u.settings.first_moment_type, scaling_power=1)
    return u.assign(mean, u.op("Blend", mean, x, decay, lambda h: (1 - decay(h)) * factor(h)))


def _moving_square(u: WeightUpdate, x: Tensor, factor: Formula, decay: Formula, start: float = 0) -> Tensor:
    square = u.state("SecondMoment", u.settings.second_moment_type, scaling_power=2, start=start)
    return u.assign(square, u.op("BlendSquare", square, x, decay, lambda h: (1 - decay(h)) * factor(h) ** 2))


def _epsilon(h: Values) -> float:
    return h.epsilon * h.state_scaling


def _epsilon_under_root(h: Values) -> float:
    return h.epsilon * h.state_scaling**2


def _undamped(h: Values) -> float:
    return 1 - h.dampening if h.momentum or h.always_dampen else 1


def _velocity_rate(h: Values) -> float:
    return h.learning_rate / h.state_scaling


def sgd(u: WeightUpdate) -> Tensor:
    if not u.uses("momentum"):
        return _plain_sgd(u)
    gradient, factor = _decayed_gradient(u)
    rate = u.coefficient(lambda h: factor(h) * _undamped(h))
    if _spares_first_step(u):
        rate = u.op("Where", u.op("Equal", u.step, 1), factor, rate)
    old = u.state("Momentum", u.settings.first_moment_type, scaling_power=1)
    velocity = u.assign(old, u.op("Blend", old, gradient, lambda h: h.momentum, rate))
    if u.fixed("nesterov"):
        velocity = u.op("Blend", gradient, velocity, factor, lambda h: h.momentum, to=old.dtype)
    return _descend(u, velocity, _velocity_rate)


def _spares_first_step(u: WeightUpdate) -> bool:
    """torch starts the velocity at the first gradient, undamped."""
    return not u.fixed("always_dampen") and u.uses("dampening")


def _plain_sgd(u: WeightUpdate) -> Tensor:
    """With no state, either kind of weight decay only shrinks the weight, so one op does it all."""

    def rate(h: Values) -> float:
        return -_velocity_rate(h) * _undamped(h) * _unscaling(h)

    def kept_share(h: Values) -> float:
        return 1 - h.learning_rate * h.weight_decay * (1 if h.decoupled_decay else _undamped(h))

    if u.uses("weight_decay"):
        return u.op("Blend", u.weight, u.gradient, kept_share, rate)
    return u.op("ScaledAdd", u.weight, u.gradient, rate)


def can_combine(u: WeightUpdate) -> bool:
    """Whether micro-batches may add their gradients straight into SGD's velocity."""
    if u.sharded or u.name in u.settings.replica_groups:
        return False
    return u.settings.optimiser == "sgd" and u.uses("momentum") and not (u.fixed("nesterov") or _spares_first_step(u))


def combined_rate(h: Values) -> float:
    return _unscaling(h) * _undamped(h)


def _combined_l2_rate(h: Values) -> float:
    return 0 if h.decoupled_decay else _l2_rate(h) * _undamped(h)


def combined_velocity(u: WeightUpdate) -> Tensor:
    """Between updates it holds all of the next velocity but the gradients: at first, only the L2 term."""
    velocity = u.state("CombinedMomentum", u.settings.first_moment_type, scaling_power=1)
    if (rate := _combined_l2_rate(u.training.values[u.name])) and (weight := u.variable.load):
        velocity.load = lambda: NEAREST.settle(rate * weight(), velocity.dtype)
    return velocity


def combined_sgd(u: WeightUpdate, accumulator: Tensor) -> Tensor:
    """`u.gradient` is the velocity. It decays and takes the next L2 term now, ready for the next gradients."""
    weight = _descend(u, u.gradient, _velocity_rate)
    if not u.fixed("decoupled_decay") and u.uses("weight_decay"):
        u.assign(accumulator, u.op("Blend", u.gradient, weight, lambda h: h.momentum, _combined_l2_rate))
    else:
        u.assign(accumulator, u.op("Mul", u.gradient, lambda h: h.momentum))
    return weight


def _log_beta1(h: Values) -> float:
    """A decay of zero has no bias to correct."""
    return math.log(h.beta1) if h.beta1 and h.bias_correction else -math.inf


def _log_beta2(h: Values) -> float:
    return math.log(h.beta2) if h.beta2 and h.bias_correction else -math.inf


def _adam_step(u: WeightUpdate, keep: Formula, rate: Formula, **attrs: object) -> Tensor:
    gradient, factor = _decayed_gradient(u)
    mean = _moving_average(u, gradient, factor, lambda h: h.beta1)
    square = _moving_square(u, gradient, factor, lambda h: h.beta2)
    if u.fixed("amsgrad"):
        largest = u.state("LargestMoment", u.settings.second_moment_type, scaling_power=2)
        square = u.assign(largest, u.op("Max", largest, square))
    return u.op("AdamStep", u.weight, mean, square, u.step, keep, rate, _epsilon, _log_beta1, _log_beta2, **attrs)


def adam(u: WeightUpdate) -> Tensor:
    return _adam_step(u, _kept_share, lambda h: -h.learning_rate)


def lamb(u: WeightUpdate) -> Tensor:
    """You et al. (2020): Adam's direction, scaled to the weight's own norm."""
    direction = _adam_step(u, lambda h: h.weight_decay * h.decoupled_decay, lambda h: 1, to=widened(u.weight.dtype))
    weight_norm = u.op("Min", u.op("Sqrt", u.squared_norm(u.weight)), lambda h: h.max_weight_norm)
    direction_norm = u.op("Sqrt", u.squared_norm(direction))
    has_ratio = u.op("Greater", u.op("Min", weight_norm, direction_norm), 0)
    trust = u.op("Where", has_ratio, u.op("Div", weight_norm, direction_norm), 1)
    return u.op("ScaledAdd", u.weight, direction, u.op("Mul", trust, lambda h: -h.learning_rate))


def adamax(u: WeightUpdate) -> Tensor:
    """TensorFlow and PopART add epsilon to the largest gradient as they divide, and torch as it stores it."""
    gradient, factor = _decayed_gradient(u)
    mean = _moving_average(u, gradient, factor, lambda h: h.beta1)
    old = u.state("SecondMoment", u.settings.second_moment_type, scaling_power=1)
    is_tensorflow = u.fixed("tensorflow_variant")
    largest = u.assign(
        old, u.op("BlendMax", old, gradient, lambda h: h.beta2, factor, 0 if is_tensorflow else _epsilon)
    )
    if is_tensorflow:
        largest = u.op("Add", u.builder.cast(largest, widened(old.dtype)), _epsilon)
    return u.op("AdamaxStep", u.weight, mean, largest, u.step, _kept_share, lambda h: -h.learning_rate, _log_beta1)


def rmsprop(u: WeightUpdate) -> Tensor:
    """TensorFlow starts the squares at 1, has epsilon under the root and the learning rate inside the momentum."""
    is_tensorflow, (gradient, factor) = u.fixed("tensorflow_variant"), _decayed_gradient(u)
    square = _moving_square(u, gradient, factor, lambda h: h.alpha, start=is_tensorflow)
    if u.fixed("centred"):
        mean = _moving_average(u, gradient, factor, lambda h: h.alpha)
        square = u.op("BlendSquare", square, mean, 1, -1, to=widened(square.dtype))
    return _root_descent(u, gradient, factor, square, (_epsilon_under_root, 0) if is_tensorflow else (0, _epsilon))


def _root_descent(
    u: WeightUpdate, gradient: Tensor, factor: Formula, square: Tensor, epsilons: tuple[Formula | float, ...]
) -> Tensor:
    """Along the gradient over the root of `square`, with any momentum."""
    is_tensorflow = u.fixed("tensorflow_variant")
    if not u.uses("momentum"):
        return u.op(
            "RootStep", u.weight, gradient, square, _kept_share, lambda h: -h.learning_rate * factor(h), *epsilons
        )

    def rate(h: Values) -> float:
        return factor(h) * (h.learning_rate if is_tensorflow else 1)

    old = u.state("Momentum", u.settings.first_moment_type)
    velocity = u.assign(old, u.op("RootStep", old, gradient, square, lambda h: h.momentum, rate, *epsilons))
    return _descend(u, velocity, lambda h: 1 if is_tensorflow else h.learning_rate)


def adagrad(u: WeightUpdate) -> Tensor:
    gradient, factor = _decayed_gradient(u)
    old = u.state("SecondMoment", u.settings.second_moment_type, scaling_power=2)
    square = u.assign(old, u.op("BlendSquare", old, gradient, 1, lambda h: factor(h) ** 2))
    return _root_descent(u, gradient, factor, square, (0, _epsilon))


def adadelta(u: WeightUpdate) -> Tensor:
    (gradient, factor), wide = _decayed_gradient(u), widened(u.weight.dtype)
    square = _moving_square(u, gradient, factor, lambda h: h.alpha)
    steps = u.state("SquaredStep", u.settings.second_moment_type)
    typical_step = u.op("Sqrt", u.op("Add", u.builder.cast(steps, wide), lambda h: h.epsilon))
    direction = u.op("RootStep", gradient, gradient, square, 0, factor, _epsilon_under_root, 0, to=wide)
    step = u.op("Mul", direction, typical_step)
    u.assign(steps, u.op("BlendSquare", steps, step, lambda h: h.alpha, lambda h: 1 - h.alpha))
    if u.uses("momentum"):
        old = u.state("Momentum", u.settings.first_moment_type)
        step = u.assign(old, u.op("Blend", old, step, lambda h: h.momentum, 1))
    return _descend(u, step, lambda h: h.learning_rate)


RULES: dict[str, Callable[[WeightUpdate], Tensor]] = {
    rule.__name__: rule for rule in (sgd, adam, lamb, adamax, rmsprop, adagrad, adadelta)
} | {"adamw": adam}
