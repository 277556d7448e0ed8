import numpy as np
import pytest

from oracles import Net, check


class Term:
    """Writes a formula's nodes as the operators are applied."""

    def __init__(self, net, name):
        self.net, self.name = net, name

    def op(self, op_type, *operands, **attrs):
        names = [x.name if isinstance(x, Term) else np.array(x, "f4" if np.isscalar(x) else "i8") for x in operands]
        return Term(self.net, self.net.op(op_type, *names, **attrs))

    def __call__(self, op_type, *others, **attrs):
        return self.op(op_type, self, *others, **attrs)


for _method, _type in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "pow": "Pow"}.items():
    setattr(Term, f"__{_method}__", lambda x, y, op_type=_type: x.op(op_type, x, y))
    setattr(Term, f"__r{_method}__", lambda x, y, op_type=_type: x.op(op_type, y, x))


def mean(x, axes=(-1,)):
    return x("ReduceMean", axes)


def torch_norm(x, w):
    d = x - mean(x)
    return d / (mean(d**2) + 1e-5)("Sqrt") * w + w


def keras_norm(x, w):
    m = mean(x)
    k = (mean((x - m) ** 2) + 1e-3)("Sqrt")("Reciprocal") * w
    return x * k + (w - m * k)


def flax_norm(x, w):
    m = mean(x)
    return (x - m) * ((mean(x * x) - m * m + 1e-6) ** -0.5 * w)


def softmax(x, w):
    e = (x - x("ReduceMax", [1]))("Exp")
    return e / e("ReduceSum", [1])


FUSED = [
    ("Gelu", lambda x, w: x * ((x / 1.4142135)("Erf") + 1) * 0.5),
    ("Gelu", lambda x, w: (0.5 * x) * (1 + (x * 0.70710678)("Erf"))),
    ("Gelu", lambda x, w: x * (0.5 + 0.5 * (x * 0.70710678)("Erf"))),
    ("Gelu", lambda x, w: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3))("Tanh"))),
    ("Gelu", lambda x, w: x * (0.5 * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x))("Tanh")))),
    ("LayerNormalization", torch_norm),
    ("LayerNormalization", keras_norm),
    ("LayerNormalization", flax_norm),
    ("RMSNormalization", lambda x, w: w * (x * (1 / (mean(x**2) + 1e-6)("Sqrt")))),
    ("RMSNormalization", lambda x, w: x / ((x * x)("ReduceSum", [-1]) / 8 + 1e-6)("Sqrt")),
    ("Softmax", softmax),
    ("LogSoftmax", lambda x, w: x - x("Exp")("ReduceSum", [2])("Log")),
]
LOOK_ALIKES = [
    lambda x, w: x * ((x / 1.5)("Erf") + 1) * 0.5,
    lambda x, w: w * ((x / 1.4142135)("Erf") + 1) * 0.5,
    lambda x, w: 0.5 * x * (1 + (0.7978845608 * (x + 0.05 * x**3))("Tanh")),
    lambda x, w: (x - mean(x, [1])) / (mean((x - mean(x)) ** 2) + 1e-5)("Sqrt"),
    lambda x, w: x / ((x * x)("ReduceSum", [-1]) / 7 + 1e-6)("Sqrt"),
    lambda x, w: x("Exp") / (x * w)("Exp")("ReduceSum", [1]),
]
FUSED_TYPES = {name for name, _ in FUSED}


def written(formula):
    net = Net()
    formula(Term(net, net.input(2, 5, 8)), Term(net, net.weight(8)))
    return net


def reported(executable):
    return [row["type"] for row in executable.profile().to_dict()["ops"] if row["type"] not in ("Input", "Output")]


@pytest.mark.parametrize(("op_type", "formula"), FUSED)
def test_a_decomposed_op_is_one_row_with_the_same_values(op_type, formula):
    assert reported(check(written(formula))) == [op_type]


@pytest.mark.parametrize("formula", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(formula):
    assert FUSED_TYPES.isdisjoint(reported(check(written(formula))))


@pytest.mark.parametrize("formula", [formula for _, formula in FUSED[::3]])
def test_any_intermediate_result_can_still_be_read(formula):
    net = written(formula)
    for node in net.nodes[:-1]:
        check(net, net.nodes[-1].output[0], node.output[0])


def test_a_second_reader_or_the_option_prevents_fusing():
    net = written(softmax)
    assert "Softmax" not in reported(check(net, net.nodes[-1].output[0], net.nodes[-2].output[0]))
    assert "Softmax" not in reported(check(net, disable_passes=["fuse_patterns"]))
