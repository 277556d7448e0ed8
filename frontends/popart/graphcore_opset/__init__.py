"""`builder.aiGraphcore`: the ops of the ai.graphcore domain. The compiler's importer gives them their meaning."""

from popart.graphcore_opset.collectives import Collectives
from popart.graphcore_opset.effects import Effects
from popart.graphcore_opset.indexing import Indexing
from popart.graphcore_opset.layers import Layers
from popart.graphcore_opset.losses import Losses


class AiGraphcore(Layers, Losses, Indexing, Effects, Collectives):
    version = 1
