"""The prefixes of the tensors that PopART adds to a model. A gradient is anchored as its prefix plus the tensor id."""

from collections.abc import Callable


def _prefix(text: str) -> Callable[[], str]:
    return lambda: text


reservedGradientPrefix = _prefix("Gradient___")
reservedAccumPrefix = _prefix("Accum___")
reservedAcclPrefix = _prefix("Accl___")
reservedAccl1Prefix = _prefix("Accl1___")
reservedAccl2Prefix = _prefix("Accl2___")
reservedAccl3Prefix = _prefix("Accl3___")
reservedStepPrefix = _prefix("Step___")
reservedStashedPrefix = _prefix("Stashed___")
reservedRestoredPrefix = _prefix("Restored___")
reservedUpdatedVarPrefix = _prefix("UpdatedVar___")
reservedRemoteArgPrefix = _prefix("RemoteArg___")
reservedLossScalingPrefix = _prefix("lossScaling_")
reservedRandomSeedPrefix = _prefix("randomSeed___")
reservedAcclToUpdatePrefix = _prefix("AcclIntoUpdate___")
reservedAcclFinalOutPrefix = _prefix("AcclOutOfAcclUpdate___")
reservedDefaultScaledLearningRate0Prefix = _prefix("scaledLearningRate0___default___")
reservedDefaultWeightDecayScaleFactor0Prefix = _prefix("weightDecayScaleFactor0___default___")
