"""What needs training or several IPUs can be set up, and is refused by name when a session would use it."""

import pytest

import popart
from front_popart.driving import build, floats, model_device, new_session


def test_optimisers_hold_their_values():
    sgd = popart.SGD({"defaultLearningRate": (0.5, False), "lossScaling": (8, True), "nesterov": (True, True)})
    sgd.insertSpecific("w", {"learningRate": (0.25, True)})
    rates = sgd.learningRates()
    assert (rates.getDefault().val(), rates.getDefault().isConst(), rates.get("w").val()) == (0.5, False, 0.25)
    assert (sgd.getLossScalingVal(), popart.ConstSGD(0.1, 0.2).weightDecays().getDefault().val()) == (8, 0.2)
    assert popart.Adam({}, mode=popart.AdamMode.Lamb).beta2s().getDefault().val() == 0.999
    with pytest.raises(popart.popart_exception, match="Invalid key, defaultBeta1"):
        popart.Adaptive({"defaultBeta1": (0.9, True)})


def test_a_training_session_is_refused():
    builder, [loss], _ = build(lambda b, ids: b.aiGraphcore.l1loss(ids, 0.1), floats(2))
    flow = popart.DataFlow(1, [popart.reservedGradientPrefix() + "input"])
    with pytest.raises(popart.popart_exception, match="TrainingSession is not supported"):
        popart.TrainingSession(builder.getModelProto(), flow, loss, popart.ConstSGD(0.1), model_device())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("virtualGraphMode", popart.VirtualGraphMode.Auto),
        ("replicatedGraphCount", 2),
        ("enablePipelining", True),
        ("accumulationFactor", 4),
        ("weightTensorLocationSettings", popart.TensorLocationSettings(popart.TensorStorage.OffChip)),
    ],
)
def test_options_are_refused(name, value):
    builder, outputs, _ = build(lambda b, ids: b.aiOnnx.relu(ids), floats(2))
    with pytest.raises(popart.popart_exception, match=f"'{name}' is not supported"):
        new_session(builder, outputs, **{name: value})
