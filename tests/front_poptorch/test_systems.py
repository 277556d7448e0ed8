"""Several IPUs, accumulation and the other levers: the values stay those of torch, and the profile changes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from front_poptorch.driving import Module, assert_same_weights, batches, compiled, ir_ops, regression, torch_step

OFF_CHIP = poptorch.TensorLocationSettings().useOnChipStorage(False)


def in_blocks(*ipus):
    layers = nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 3)
    return regression(*map(poptorch.BeginBlock, layers, "abc", ipus or [None] * 3))


def phases(kind, *ipus):
    return kind(*(poptorch.Phase(block).ipus(ipu) for block, ipu in zip("abc", ipus, strict=True)))


def profile_of(executor):
    return executor.getProfile().to_dict()


@pytest.mark.parametrize(
    ("ipus", "strategy", "replicas", "expected"),
    [
        ((0, 1, 2), poptorch.PipelinedExecution(), 2, (6, True, False)),
        ((0, 1, 0), poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement), 1, (2, True, False)),
        (
            (),
            poptorch.ShardedExecution(poptorch.Stage("a", "b").ipu(1), poptorch.Stage("c").ipu(0)),
            1,
            (2, False, False),
        ),
        ((), phases(poptorch.SerialPhasedExecution, 0, 0, 0), 2, (2, False, True)),
        ((), phases(poptorch.ParallelPhasedExecution, 0, 1, 0), 1, (2, False, True)),
    ],
)
def test_strategies_train_as_torch_does(ipus, strategy, replicas, expected):
    reference = copy.deepcopy(model := in_blocks(*ipus))
    options = poptorch.Options().setExecutionStrategy(strategy).replicationFactor(replicas).deviceIterations(2)
    options.Training.gradientAccumulation(5)
    executor = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters(), 0.05))
    loader = poptorch.DataLoader(options, torch.utils.data.TensorDataset(*batches(1, 60)[0]), batch_size=3)
    assert loader.combinedBatchSize == 30 * replicas
    optimizer = torch.optim.Adam(reference.parameters(), 0.05)
    for x, target in loader:
        output, loss = executor(x, target)
        for batch in zip(x.chunk(2), target.chunk(2), strict=True):
            last = reference(*batch)[0][-3 * replicas :]
            torch_step(reference, optimizer, *batch)
        assert_close(output, last)
        assert loss.shape == (replicas,) * (replicas > 1)
    assert_same_weights(model, reference)
    device, system = (profile_of(executor)[key] for key in ("device", "system"))
    assert (device["num_ipus"], system["pipelined"], system["streaming_bytes"] > 0) == expected


def test_pipelined_inference_with_a_proportion_for_each_ipu(tmp_path):
    model, (x, target) = in_blocks(0, 1, 1), batches(1, 8)[0]
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    executor = poptorch.inferenceModel(model, options.setAvailableMemoryProportion({"IPU0": 0.1, "IPU1": 0.4}))
    assert_close(executor(x, target)[0], model.net(x))
    first, second, _ = (op for op in profile_of(executor)["ops"] if op["plan"])
    assert (first["ipu"], second["ipu"]) == (0, 1)
    assert second["plan"]["budget_bytes"] / first["plan"]["budget_bytes"] == pytest.approx(4, rel=0.01)
    assert "IpuCopy" in {op["type"] for op in ir_ops(executor)}
    assert 2 * executor.getLatency()[2] == pytest.approx(profile_of(executor)["seconds"])
    executor.save(tmp_path)
    assert profile_of(poptorch.load(tmp_path))["cycles"] == profile_of(executor)["cycles"]


def test_batch_norm_in_a_replicated_pipeline_keeps_the_first_replicas_statistics():
    model = regression(nn.Tanh(), poptorch.BeginBlock(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), ipu_id=1))
    options, reference = poptorch.Options().replicationFactor(2), copy.deepcopy(model)
    options.Training.gradientAccumulation(3)
    x, target = batches(1, 24)[0]
    poptorch.trainingModel(model, options)(x, target)
    for micro_batch in x.split(4)[::2]:
        reference.net(micro_batch)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def test_summed_gradients_with_state_sharded_and_everything_off_the_chip():
    reference = copy.deepcopy(model := regression())
    options = poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(3).accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    sharded = copy.deepcopy(OFF_CHIP).useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(4)
    options.TensorLocations.setOptimizerLocation(sharded).setAccumulatorLocation(OFF_CHIP).setWeightLocation(OFF_CHIP)
    optimizer = poptorch.optim.SGD(model.parameters(), 0.1 / 6, momentum=0.9)
    executor = poptorch.trainingModel(model, options, optimizer)
    expected = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for batch in batches(3):
        executor(*batch)
        torch_step(reference, expected, *batch)
        velocity = optimizer.state[model.net[0].weight]["momentum_buffer"]
        assert_close(velocity / 6, expected.state[reference.net[0].weight]["momentum_buffer"])
    assert_same_weights(model, reference)
    operations = ir_ops(executor)
    assert "ReduceScatter" in " ".join(op["type"] for op in operations)
    loaded = {op["inputs"][0]["name"] for op in operations if op["type"] == "RemoteLoad"}
    assert {"net.0.weight", "Momentum___net.0.weight", "Accumulator___net.0.weight"} <= loaded


def test_recomputation_starts_from_the_checkpoint():
    def forward(self, x):
        x = poptorch.recomputationCheckpoint(self.first(x).sin().sin())
        return poptorch.identity_loss(x.cos().cos(), "mean")

    model, x, matmuls = Module(forward, first=nn.Linear(4, 4)), torch.randn(3, 4), []
    for each, recomputation in ((twin := copy.deepcopy(model), 0), (model, 1)):
        options = poptorch.Options()
        options._Popart.set("autoRecomputation", recomputation)
        executor = poptorch.trainingModel(each, options)
        executor(x)
        matmuls.append(sum(op["name"].startswith("first/") for op in ir_ops(executor) if "MatMul" in op["type"]))
        assert ("recomputationCheckpoint" in str(executor.getProfile())) == (not recomputation)
    assert matmuls == [2, 3]
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("grouping", "rows"),
    [(poptorch.CommGroupType.Consecutive, [0, 0, 1, 1]), (poptorch.CommGroupType.Orthogonal, [0, 1, 0, 1])],
)
def test_replicas_of_a_group_share_their_input(grouping, rows):
    options = poptorch.Options().replicationFactor(4).inputReplicaGrouping(2, grouping).deviceIterations(2)
    assert poptorch.inferenceModel(nn.ReLU(), options)(torch.arange(4.0)).tolist() == rows + [2 + row for row in rows]


def test_phase_settings_without_effect_are_listed():
    strategy = phases(poptorch.SerialPhasedExecution, 0, 0, 0).setTensorsLiveness(poptorch.Liveness.OffChipAfterFwd)
    options = poptorch.Options().setExecutionStrategy(strategy)
    options.TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage())
    executor = compiled(in_blocks(), *batches(1)[0], options=options)
    assert "without effect on a simulator: setTensorsLiveness." in str(executor.getProfile())
    assert profile_of(executor)["system"]["streaming_bytes"] == 0


def test_io_tiles_overlap_transfers():
    def forward(x):
        return poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapDeviceIterationLoop).sin()

    options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    with pytest.raises(poptorch.Error, match="No IO tiles allocated"):
        compiled(forward, torch.ones(2), options=options.clone())
    options.TensorLocations.numIOTiles(32)
    assert profile_of(compiled(forward, torch.ones(2), options=options))["system"]["io_tiles"] == 32


@pytest.mark.parametrize(
    ("wrap", "ipus", "change", "message"),
    [
        (poptorch.inferenceModel, (0, 1, 1), lambda o: o, r"deviceIterations must be .* stages \(2\)"),
        (poptorch.trainingModel, (0, 1, 1), lambda o: o.deviceIterations(3), r"gradientAccumulation .* stages \(3\)"),
        (poptorch.inferenceModel, (0, 2, 2), lambda o: o.deviceIterations(3), "none is in stage 1"),
        (poptorch.inferenceModel, (0, 1, 0), lambda o: o.deviceIterations(3), "only flow to later stages"),
        (poptorch.inferenceModel, (0, 0, 0), lambda o: o.replicationFactor(3), "use of 3 IPUs.* minimum of 4"),
        (poptorch.trainingModel, (0, 0, 0), lambda o: o.Distributed.configureProcessId(0, 2), "between processes"),
    ],
)
def test_bad_systems_are_named(wrap, ipus, change, message, monkeypatch):
    monkeypatch.setenv("IPUSIM_DEVICE", "mk2")
    change(options := poptorch.Options())
    with pytest.raises(poptorch.Error, match=message):
        wrap(in_blocks(*ipus), options).compile(*batches(1)[0])


def test_replicas_change_buffers_only_without_broadcasting():
    model = Module(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(1))
    options, x = poptorch.Options().replicationFactor(2), torch.tensor([1.0, 2.0])
    with pytest.raises(poptorch.Error, match=r"changes 'total'.*broadcastBuffers\(False\)"):
        compiled(model, x, options=options.clone())
    executor = poptorch.inferenceModel(model, options.broadcastBuffers(False))
    assert [executor(x).tolist() for _ in range(2)] == [[1, 2], [2, 4]]


def test_groups_of_replicas_train_their_own_shards_of_a_weight(tmp_path):
    def forward(self, x):
        return poptorch.identity_loss((x @ self.weight).square(), "mean")

    model, x = Module(forward, weight=nn.Parameter(torch.randn(3, 4, 2))), torch.randn(10, 4)
    reference = nn.Parameter(model.weight.detach().clone())
    optimizer, expected = (torch.optim.Adam([weight], 0.1) for weight in (model.weight, reference))
    options = poptorch.Options().replicationFactor(6).inputReplicaGrouping(3, poptorch.CommGroupType.Consecutive)
    executor = poptorch.trainingModel(model, options, optimizer)
    executor.weight.replicaGrouping(poptorch.CommGroupType.Orthogonal, 2, poptorch.VariableRetrievalMode.OnePerGroup)
    executor(x)
    executor.save(tmp_path)
    (loaded := poptorch.load(tmp_path))(x)
    for _ in range(2):
        expected.zero_grad()
        (x @ reference).square().mean((1, 2)).sum().backward()
        expected.step()
    assert_close(loaded.weight, reference)
    with pytest.raises(poptorch.Error, match=r"'weight' has 1 group\(s\) of replicas"):
        poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2))(x)
