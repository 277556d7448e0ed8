"""PopTorch's own operations and annotations."""

import re

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from front_poptorch.driving import Module, compiled, ir_ops, plans
from poptorch import MatMulSerializationMode


def assert_same_as_on_cpu(function, *calls):
    executor = poptorch.inferenceModel(function)
    for args in calls:
        assert_close(executor(*args), function(*args))
    return executor


def test_proportions_reach_their_ops_and_change_the_plans(capfd):
    def forward(self, x, image):
        tight = poptorch.set_available_memory(self.tight(x), 0.02)
        with poptorch.MultiConv().availableMemoryProportions([0.2]).partialsTypes(torch.float):
            multi = self.multi(image)
        return self.wide(x), tight, poptorch.set_available_memory(self.conv(image), 0.1), multi

    layers = {name: nn.Linear(1024, 1024) for name in ("tight", "wide")}
    model = Module(forward, **layers, conv=nn.Conv2d(4, 4, 3), multi=nn.Conv2d(4, 4, 1))
    options = poptorch.Options().setAvailableMemoryProportion({"IPU0": 0.8, "IPU3": 0.1})
    poptorch.setLogLevel("TRACE")
    found = plans(compiled(model, torch.empty(2, 1024, 1024), torch.empty(1, 4, 8, 8), options=options))
    whole = found["wide/MatMul"]["budget_bytes"] / 0.8
    shares = {name: round(plan.pop("budget_bytes") / whole, 2) for name, plan in found.items()}
    assert shares == {"tight/MatMul": 0.02, "wide/MatMul": 0.8, "conv/Conv": 0.1, "multi/Conv": 0.2}
    assert found["tight/MatMul"] != found["wide/MatMul"]
    logged = r"(%\S+) : .* = popart::matmul.*\n.*set_available_memory\[\w+=0.02\]\(\1\)"
    assert re.search(logged, capfd.readouterr().err)


def test_bad_proportion():
    with pytest.raises(poptorch.Error, match=r"must be in \(0,1\]"):
        compiled(lambda x: poptorch.set_available_memory(x @ x, 0), torch.ones(2, 2))
    with pytest.raises(poptorch.Error, match="IPU0"):
        poptorch.Options().setAvailableMemoryProportion({"0": 0.5})


def test_serialized_matmul():
    def forward(a, b):
        products = [poptorch.serializedMatMul(a, b, mode, 2, True) for mode in MatMulSerializationMode]
        products[0] = poptorch.set_available_memory(products[0], 0.1)
        return [*products, poptorch.serializedMatMul(a[0, 0], b, MatMulSerializationMode.ReducingDim, 3)]

    executor = assert_same_as_on_cpu(forward, (torch.randn(2, 4, 6), torch.randn(6, 8)))
    assert [op["type"] for op in ir_ops(executor)].count("MatMul") == 2 + 2 + 2 + 1 + 3
    tight, *others = (plan["budget_bytes"] for plan in plans(executor).values())
    assert tight < min(others)
    with pytest.raises(poptorch.Error, match="factor 2 for a dimension of 3"):
        compiled(forward, torch.randn(2, 3, 6), torch.randn(6, 8))


@pytest.mark.parametrize(("disable", "name"), [(False, "outer/stack/0/Tanh"), (True, "outer/Tanh")])
def test_scopes_name_the_ops(disable, name):
    def forward(self, x):
        with torch.no_grad(), poptorch.NameScope("outer"):
            x = self.stack[0](x)
        return poptorch.nop(x)

    options = poptorch.Options().disableModuleNamescope() if disable else None
    executor = compiled(Module(forward, stack=nn.ModuleList([nn.Tanh()])), torch.ones(2), options=options)
    assert [op["name"].removesuffix(":InPlace") for op in ir_ops(executor)] == [name, "Nop"]


def test_print_runs_at_each_iteration_even_if_unused(capfd):
    def forward(x):
        poptorch.ipu_print_tensor(x + 1, "next")
        return x

    poptorch.inferenceModel(forward, poptorch.Options().deviceIterations(2))(torch.arange(4, dtype=torch.int32))
    assert re.findall(r"next: (.*)", capfd.readouterr().err) == ["(1, 2)", "(3, 4)"]


def test_dynamic_slices_and_losses():
    def forward(x, start):
        window = poptorch.dynamic_slice(x, -1, start, 4, 2)
        losses = [poptorch.identity_loss(x, reduction) for reduction in ("sum", "mean", "none")]
        return poptorch.recomputationCheckpoint(window), poptorch.dynamic_update(x, window, 1, start, 2), losses

    assert_same_as_on_cpu(forward, *((torch.randn(2, 8), torch.tensor([start])) for start in (0, 3)))


def test_nested_loops_and_branches():
    def forward(self, x, limit):
        def inner(y):
            return poptorch.cond(y.sum() > limit, lambda a: a.mul_(0.5), [y], lambda a, b: self.layer(a) + b, [y, x])

        def outer(y, count):
            return poptorch.for_loop(2, inner, [y + 1])[0], count + 1

        return poptorch.for_loop(3, outer, [x, torch.tensor(0.0)]), poptorch.for_loop(0, inner, [x])

    model = Module(forward, layer=nn.Linear(3, 3))
    executor = assert_same_as_on_cpu(model, *((torch.randn(3), torch.tensor(limit)) for limit in (-9.0, 1.0, 9.0)))
    assert not any("MatMul" in op["type"] for op in ir_ops(executor))


def test_loop_that_changes_outer_tensors_is_unrolled():
    def forward(x):
        step = torch.zeros_like(x)
        return poptorch.for_loop(4, lambda y: y + step.add_(1), [x])

    assert poptorch.inferenceModel(forward)(torch.zeros(1))[0].item() == 10


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: poptorch.for_loop(2, torch.sin, x), "Object is not list"),
        (lambda x: poptorch.for_loop(2, torch.sum, [x]), r"shapes are \[\[2\]\] and \[\[\]\]"),
        (lambda x: poptorch.cond(x[0] > 0, torch.sum, [x], torch.sin, [x]), "alike"),
        (lambda x: poptorch.cond(x[0] > 0, lambda: x.add_(1), [], lambda: x, []), "changes a tensor from outside"),
        (lambda x: poptorch.dynamic_slice(x, 0, x[0], 3), "Size 3 does not fit"),
        (lambda x: poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop), "ShardedExecution"),
    ],
)
def test_misuse(function, message):
    with pytest.raises(poptorch.Error, match=message):
        compiled(function, torch.ones(2))


def test_blocks_are_recorded(tmp_path, monkeypatch):
    @poptorch.BlockFunction("head", ipu_id=0)
    def head(x):
        with poptorch.Attribute(note={"key": "value"}):
            return x.exp()

    def forward(self, x):
        with poptorch.Block(ipu_id=0):
            x = x.sin()
        return head(self.body(x).cos())

    monkeypatch.setenv("POPTORCH_EXPORT_PROTO_FILE", str(tmp_path / "model.onnx"))
    model = Module(forward, body=poptorch.BeginBlock(nn.Tanh(), "body", ipu_id=0))
    options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
    x = torch.randn(2)
    assert_close(poptorch.inferenceModel(model, options)(x), model(x))
    nodes = {
        node.op_type: {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        for node in onnx.load(tmp_path / "model.onnx").graph.node
    }
    assert {name: marks["__pipeline_stage"] for name, marks in nodes.items()} == {
        "Sin": 0,
        "Tanh": 1,
        "Cos": 1,
        "Exp": 2,
    }
    assert nodes["Exp"]["note"] == [b"key:value"]
    assert "(body): BeginBlock(user_id=body, ipu_id=0) Tanh()" in repr(poptorch.inferenceModel(model))
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model.body)
    poptorch.removeBlocks(model)
    with pytest.raises(poptorch.Error, match="No active Block"):
        compiled(model, x)


def test_stages_choose_the_ipu():
    model = nn.Sequential(poptorch.BeginBlock(nn.Tanh(), "a"), poptorch.BeginBlock(nn.ReLU(), "b"))
    strategy = poptorch.PipelinedExecution("a", poptorch.Stage("b"))
    with pytest.raises(poptorch.Error, match=r"pipeline stages \(2\)"):
        compiled(model, torch.ones(2), options=poptorch.Options().setExecutionStrategy(strategy))
    strategy.stage("b").ipu(0)
    compiled(model, torch.ones(2), options=poptorch.Options().setExecutionStrategy(strategy))
    with pytest.raises(poptorch.Error, match="requires an ipu_id for block 'a'"):
        compiled(model, torch.ones(2))


def test_ops_that_run_only_on_the_device():
    def forward(log_probs, lengths):
        softsign = poptorch.custom_op([log_probs], "Softsign", "ai.onnx", 1, [log_probs])[0]
        return softsign, *poptorch.ctc_beam_search_decoder(log_probs, lengths)

    log_probs = (20 * nn.functional.one_hot(torch.tensor([[1], [1], [0], [1], [2]]))).float().log_softmax(2)
    softsign, _, length, labels = poptorch.inferenceModel(forward)(log_probs, torch.tensor([5]))
    assert_close(softsign, nn.functional.softsign(log_probs))
    assert labels[0, 0, : length.item()].tolist() == [1, 1, 2]
