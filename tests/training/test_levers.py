"""The ways to make training fit leave its results alone, and show in memory and time."""

import pytest
import torch

import ipusim
from oracles import Net, assert_match
from training.twins import cnn, mlp, transformer

UPDATES, PARTS = 3, 4
OPTIMISERS = {
    "sgd": {"learning_rate": 0.05, "momentum": 0.9, "weight_decay": 0.05},
    "clipped lamb": {"optimiser": "lamb", "learning_rate": 0.02, "max_gradient_norm": 0.3},
}
LEVERS = {
    "accumulated": ({}, {"accumulate": 4}),
    "combined": ({"combine_accumulator": True}, {"accumulate": 2, "replicas": 2}),
    "recomputed": ({}, {"accumulate": 4, "recompute": True}),
    "replicated": ({}, {"replicas": 4}),
    "sharded state": ({"shard_state": True}, {"replicas": 4}),
    "sharded and accumulated": ({"shard_state": True, "offload_state": True}, {"accumulate": 2, "replicas": 2}),
    "activations off chip": ({"offload_activations": True}, {"accumulate": 4}),
    "off chip": ({"offload_state": True, "offload_accumulators": True}, {"accumulate": 4}),
    "over two IPUs": ({}, {"replicas": 4, "ipus_per_replica": 2}),
    "pipelined": ({}, {"accumulate": 4, "pipeline": True, "ipus_per_replica": 2}),
    "pipelined and recomputed": ({}, {"accumulate": 4, "pipeline": True, "recompute": True, "ipus_per_replica": 2}),
}


def trained(twin, train, batches, tile_exact=False, replicas=1, ipus_per_replica=1, **options):
    device = ipusim.Device.load("tiny", num_ipus=replicas * ipus_per_replica)
    iterations = len(batches["x0"]) // replicas
    step = twin.compile(train, device, replicas=replicas, iterations=iterations, **options)
    leading = (iterations, replicas) if replicas > 1 else (iterations,)
    step.run({name: x.reshape(*leading, *x.shape[1:]) for name, x in batches.items()}, tile_exact=tile_exact)
    return step


@pytest.mark.parametrize("model", [mlp, transformer])
@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("lever", LEVERS)
def test_matches_plain_training_on_the_whole_batch(lever, optimiser, model):
    twin, whole, (settings, options) = model(batch=2), model(batch=2 * PARTS), LEVERS[lever]
    batches = twin.batches(UPDATES * PARTS)
    plain = trained(whole, OPTIMISERS[optimiser], {k: x.reshape(UPDATES, -1, *x.shape[2:]) for k, x in batches.items()})
    step = trained(twin, OPTIMISERS[optimiser] | settings, batches, model is mlp and optimiser == "sgd", **options)
    assert_match(twin.weights_of(step), whole.weights_of(plain))
    if lever != "combined":
        assert_match(step.training.read_state(), plain.training.read_state())


@pytest.mark.parametrize("combine", [False, True])
def test_summed_gradients(combine):
    twin = mlp()
    batches = twin.batches(UPDATES * PARTS)
    train = {"learning_rate": 0.02, "momentum": 0.5, "reduction": "sum", "combine_accumulator": combine}
    tensors = twin.tensors()
    optimiser = torch.optim.SGD(tensors.values(), lr=0.02, momentum=0.5)
    for number, batch in enumerate(zip(*batches.values(), strict=True), start=1):
        twin.torch_loss(tensors, *batch).backward()
        if number % PARTS == 0:
            optimiser.step()
            optimiser.zero_grad()
    step = trained(twin, train, batches, accumulate=2, replicas=2)
    assert_match(twin.weights_of(step), {name: x.detach().numpy() for name, x in tensors.items()})


def test_recomputation_updates_running_statistics_once():
    twin = cnn()
    pooled = next(node.output[0] for node in twin.model.graph.node if node.op_type == "MaxPool")
    steps = [trained(twin, train, twin.batches(3), tile_exact=True) for train in ({}, {"checkpoints": [pooled]})]
    assert len(steps[1].graph.ops) > len(steps[0].graph.ops)
    assert_match(*map(twin.weights_of, steps))


@pytest.mark.parametrize(
    ("annotated", "train", "options", "again"),
    [
        ({1: 2, 4: 2}, {}, {}, [1, 4]),
        ({2: 1}, {}, {"recompute": True}, [0, 1]),
        ({}, {"checkpoints": ["layer1:0", "layer4:0"]}, {}, [0, 2, 3]),
    ],
)
def test_recomputation_by_annotation(annotated, train, options, again):
    net = Net()
    y = net.op("Mul", net.input(8), net.weight(8))
    for layer in range(6):
        marks = {"__recompute_output_in_backward_pass": annotated[layer]} if layer in annotated else {}
        y = net.op("Tanh", y, name=f"layer{layer}", **marks)
    graph = ipusim.compile(net.model(), "tiny", train=train, **options).graph
    repeated = sorted(op.name for op in graph.ops if (op.type, op.phase) == ("Tanh", "backward"))
    assert repeated == [f"layer{layer}" for layer in again]


def figures(model, device="mk2", **options):
    profile = ipusim.compile(model, device, host_io=False, **options).profile().to_dict()
    return profile["memory"]["max_tile_bytes"], profile["cycles"]["total"] / profile["micro_batches"]


def test_recomputation_lowers_berts_memory_and_raises_its_cycles():
    (memory, cycles), (less, more) = (
        figures("bert-base", train="sgd", precision="fp16", dims={"batch": 4}, recompute=on) for on in (False, True)
    )
    assert less < 0.9 * memory
    assert 1.1 * cycles < more < 1.5 * cycles


@pytest.mark.parametrize(
    ("lever", "options", "is_slower"),
    [("offload_state", {}, True), ("shard_state", {"replicas": 4}, None), ("second_moment_type=half", {}, None)],
)
def test_state_levers_save_memory(lever, options, is_slower):
    device = ipusim.Device.load("mk2", num_ipus=options.get("replicas", 1), tiles_per_ipu=64)
    model = mlp([256] * 12).model
    before, after = (figures(model, device, train=train, **options) for train in ("adam", f"adam:{lever}"))
    assert after[0] < 0.95 * before[0]
    assert after[1] > before[1] or not is_slower


def test_accumulation_costs_memory_and_spreads_the_update():
    model, device = mlp([256] * 6).model, ipusim.Device.load("mk2", tiles_per_ipu=64)
    plain, accumulated = (figures(model, device, train="adam", accumulate=count) for count in (1, 8))
    assert accumulated[0] > plain[0]
    assert accumulated[1] < plain[1]


@pytest.mark.parametrize("train", ["sgd", "adam", "lamb", "rmsprop:momentum=0.9"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_variables_are_updated_in_place(train, accumulate):
    program = ipusim.compile(mlp().model, "tiny", train=train, accumulate=accumulate).program
    assignments = [op for op in program.graph.ops if op.type == "Assign"]
    assert len(assignments) >= 8
    assert {type(step).__name__ for op in assignments for step in program.lowered.steps[op]} == {"View"}


def test_each_gradient_is_used_up_before_the_next_layers_is_made():
    ops = ipusim.compile("mlp", "tiny", train="sgd").graph.ops
    order = [op.name for op in ops if op.phase != "forward" and op.type in ("MatMul", "ScaledAdd")]
    assert order.index("logits.weight") < order.index("fc1.matmul")
    assert order.index("fc1.weight") < order.index("fc0.matmul")


def test_a_new_learning_rate_reaches_every_ipu():
    twin, weights = transformer(), []
    for ipus in 1, 3:
        step = twin.compile({"optimiser": "adam", "loss_scaling": 2}, ipusim.Device.load("tiny", num_ipus=ipus))
        step.training.set(learning_rate=0.05, loss_scaling=64, epsilon=1e-3)
        step.run(twin.batches())
        weights.append(twin.weights_of(step))
    assert len({op.ipu for op in step.graph.ops}) == 3
    assert_match(*weights)
