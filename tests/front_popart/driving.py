"""Short ways to take a Builder through a session."""

import numpy as np

import popart

RANDOM = np.random.default_rng(4)


def floats(*shape, low=-1.0, high=1.0):
    return RANDOM.uniform(low, high, shape).astype(np.float32)


def model_device(**options):
    return popart.DeviceManager().createIpuModelDevice(options)


def options_with(**values):
    options = popart.SessionOptions()
    for name, value in values.items():
        setattr(options, name, value)
    return options


def new_session(builder, anchors, batches=1, device=None, patterns=None, loss=None, optimizer=None, **options):
    """With a `loss`, a TrainingSession."""
    training = {"loss": loss, "optimizer": optimizer or popart.ConstSGD(0.1)} if loss else {}
    return (popart.TrainingSession if loss else popart.InferenceSession)(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(batches, anchors),
        deviceInfo=device or model_device(),
        patterns=patterns,
        userOptions=options_with(**options),
        **training,
    )


def prepared(builder, anchors, **settings):
    session = new_session(builder, anchors, **settings)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def read_weights(session, names):
    arrays = {x: np.empty(session.getInfo(x).shape(), session.getInfo(x).data_type_lcase()) for x in names}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def build(make, *arrays, opset=10):
    """`make(builder, ids)` adds ops on one input for each array. Gives the builder, its outputs and the feed."""
    builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
    feed = {builder.addInputTensor(popart.TensorInfo(array)): array for array in arrays}
    outputs = make(builder, list(feed))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    for output in outputs:
        builder.addOutputTensor(output)
    return builder, outputs, feed


def evaluate(make, *arrays, opset=10, **settings):
    builder, outputs, feed = build(make, *arrays, opset=opset)
    anchors = step(prepared(builder, outputs, **settings), feed)
    return [anchors[output] for output in outputs]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, np.asarray(wanted), rtol=1e-4, atol=1e-5, strict=True)
