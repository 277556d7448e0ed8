"""Arguments, results, batching and the executor's state."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from front_poptorch.driving import Module, compiled
from poptorch import OutputMode

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: torch.Tensor


class Hidden:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


class HiddenParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.tensor

    def reconstruct(self, original_structure, tensor_iterator):
        return Hidden(next(tensor_iterator))


def test_nested_arguments_and_results():
    def forward(pair, table, *rest, scale=2, unused=None, **more):
        total = pair.first + pair.second[0] + table["b"] - table["a"] + rest[0].content + more["hidden"].tensor
        return {"total": total * scale, "nested": [Pair(total, total), (None, 3, pair.first)]}

    poptorch.registerCustomArgParser(Hidden, HiddenParser())
    executor = poptorch.inferenceModel(forward)
    for order in ("ab", "ba"):
        a, b, c, d = torch.randn(4, 3)
        args, hidden = (Pair(a, [b]), dict(zip(order, (c, d), strict=True)), Box(a * b)), Hidden(c * d)
        got = executor(*args, hidden=hidden)
        assert_close(got, forward(*args, hidden=hidden))
        assert isinstance(got["nested"][0], Pair)
        assert got["nested"][1][2].data_ptr() != a.data_ptr()


@pytest.fixture(scope="module")
def adder():
    return compiled(lambda x, pair, k=1, y=None: x + pair[0] * k, torch.ones(2), (torch.ones(2),))


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((torch.ones(3), (ONES,)), {}, r"Shape mismatch for x: expected torch.Size\(\[2\]\)"),
        ((ONES, (ONES.half(),)), {}, r"Data type mismatch for pair\[0\]"),
        ((ONES, (ONES, ONES)), {}, "Length mismatch for pair"),
        ((ONES, [ONES]), {}, "Type mismatch for pair"),
        ((ONES, (ONES,), 2), {}, "Value mismatch for k: expected 1 but got 2"),
        ((ONES, (ONES,)), {"y": ONES}, "Type mismatch for y"),
        ((ONES,), {}, "Mandatory parameter pair missing"),
        ((ONES, (ONES,)), {"z": 1}, "z is not a valid parameter"),
        ((ONES, (ONES,)), {"x": ONES}, "x was passed more than once"),
        ((ONES,) * 5, {}, "Too many arguments"),
    ],
)
def test_bad_call_is_named_and_leaves_the_model_usable(adder, args, kwargs, message):
    with pytest.raises(poptorch.Error, match=message):
        adder(*args, **kwargs)
    assert adder(pair=(ONES,), x=torch.arange(4.0)[::2], k=1).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("mode", "period", "rows", "sums"),
    [
        (OutputMode.Default, None, [0, 1, 2, 3, 4, 5, 6, 7], [1, 5, 9, 13]),
        (OutputMode.Final, None, [6, 7], 13),
        (OutputMode.Sum, None, [12, 16], 28),
        (OutputMode.EveryN, 2, [2, 3, 6, 7], [5, 13]),
    ],
)
def test_output_modes(mode, period, rows, sums):
    options = poptorch.Options().deviceIterations(4).outputMode(mode, period)
    got = poptorch.inferenceModel(lambda x: (x * 1, x.sum()), options)(torch.arange(8.0))
    assert [result.tolist() for result in got] == [rows, sums]


def test_batch_must_divide_into_the_iterations():
    with pytest.raises(poptorch.Error, match=r"batch dimension \(6\) must be a multiple of.*deviceIterations\(4\)"):
        compiled(nn.ReLU(), torch.ones(6), options=poptorch.Options().deviceIterations(4))


def test_unsupported_type_and_wide_integers():
    with pytest.raises(poptorch.Error, match=r"Unsupported tensor type torch.bfloat16 for 'input'"):
        compiled(nn.ReLU(), ONES.bfloat16())
    with pytest.raises(poptorch.Error, match="beyond 32 bits"):
        poptorch.inferenceModel(lambda x: x * x)(torch.tensor([2**20]))


def test_models_without_inputs_or_outputs():
    assert poptorch.inferenceModel(lambda: torch.arange(3) * 2)().tolist() == [0, 2, 4]
    assert poptorch.inferenceModel(lambda x: None)(ONES) is None


def test_input_changed_in_place_comes_back():
    def forward(x):
        x[0] += 1

    x = torch.zeros(4)
    poptorch.inferenceModel(forward, poptorch.Options().deviceIterations(2))(x)
    assert x.tolist() == [1, 0, 1, 0]


def test_cache_is_updated_between_iterations_and_calls():
    def forward(self, token):
        self.cache.copy_(poptorch.dynamic_update(self.cache, token, 0, self.position, 1))
        self.position += 1
        return self.cache.sum(0, keepdim=True)

    model = Module(forward, cache=torch.zeros(6, 2), position=torch.tensor(0))
    executor = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))
    tokens = torch.randn(6, 2)
    for pair, expected in zip(tokens.split(2), tokens.cumsum(0).split(2), strict=True):
        assert_close(executor(pair), expected)
        executor.detachFromDevice()
    assert model.position == 0
    executor.copyWeightsToHost()
    assert_close(model.cache, tokens)


def test_reassigned_buffer_is_refused_and_the_module_is_untouched():
    def forward(self, x):
        self.total = self.total + x
        self.note = x
        return x

    model = Module(forward, total=torch.zeros(2))
    with pytest.raises(poptorch.Error, match=r"Buffer total is reassigned.*copy_"):
        compiled(model, ONES)
    assert model.total.tolist() == [0, 0]
    assert not hasattr(model, "note")


def test_tensor_from_outside_the_module_is_a_constant():
    outside = torch.ones(2)
    assert poptorch.inferenceModel(lambda x: x.unsqueeze_(0) + outside)(ONES).tolist() == [[2, 2]]
    with pytest.raises(poptorch.Error, match="register_buffer"):
        compiled(lambda x: x + outside.add_(1), ONES)
    assert outside.tolist() == [1, 1]


def test_weights_move_only_when_asked():
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    second.weight = first.weight
    model = Module(lambda self, x: self.b(self.a(x)) + self.shift, a=first, b=second, shift=torch.zeros(2))
    executor = compiled(model, ONES, options=poptorch.Options().updatableNamedBuffers(["shift"]))
    before = model(ONES)
    first.weight.data *= 2
    executor.shift += 1
    assert_close(executor(ONES), before)
    executor.copyNamedBuffersToDevice()
    assert_close(executor(ONES), before + 1)
    executor.copyWeightsToDevice()
    assert_close(executor(ONES), model(ONES))
    executor.load_state_dict({name: torch.ones_like(value) for name, value in executor.state_dict().items()})
    assert executor(ONES).tolist() == [5, 5]
    model.half()
    with pytest.raises(poptorch.Error, match=r"'a.weight' is float16"):
        executor.copyWeightsToDevice()


def test_life_cycle():
    events = []
    executor = poptorch.inferenceModel(lambda x: x + poptorch.isRunningOnIpu())
    assert not executor.isCompiled()
    with pytest.raises(poptorch.Error, match="not been compiled"):
        executor.detachFromDevice()
    with (
        poptorch.registerPreCompileHook(lambda: events.append(executor.isCompiled())),
        poptorch.registerPostCompileHook(lambda: events.append(executor.isCompiled())),
    ):
        assert executor(ONES).tolist() == [2, 2]
    assert executor.model(ONES).tolist() == [1, 1]
    assert executor.compilationTime().total_seconds() > 0
    executor.detachFromDevice()
    assert not executor.isAttachedToDevice()
    executor(ONES)
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.destroy()
    assert executor(torch.ones(3)).shape == (3,)
    assert events == [False, True]


def test_anchored_tensor():
    model, x = nn.Sequential(nn.Tanh(), nn.ReLU()), torch.randn(4)
    options = poptorch.Options().deviceIterations(2)
    executor = poptorch.inferenceModel(model, options.clone().anchorTensor("inner", "0/Tanh:0", OutputMode.Final))
    executor(x)
    assert "0/Tanh:0" in executor.getTensorNames()
    assert_close(executor.getAnchoredTensor("inner"), x[2:].tanh())
    with pytest.raises(poptorch.Error, match="Anchor tensor 'absent' not in the model"):
        compiled(model, x, options=options.anchorTensor("inner", "absent"))
