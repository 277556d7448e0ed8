"""The ops of `builder.aiGraphcore` that move and choose elements."""

import numpy as np

from popart.debug_context import Name
from popart.enums import DataType, InitType, ScatterReduction
from popart.exceptions import popart_exception
from popart.graphcore_opset.base import Family, Ids, Ints, ints, reduction_name
from popart.onnx_opset import AiOnnx
from popart.tensor_info import onnx_type


class Indexing(Family):
    def init(
        self,
        shape: Ints,
        data_type: DataType,
        init_type: InitType,
        batch_axis: int | Name = -1,
        debugContext: Name = "",
    ) -> str:
        name = debugContext if isinstance(batch_axis, int) else batch_axis
        element = onnx_type(DataType(data_type))
        return self._one("Init", [], 0, name, shape=ints(shape), data_type=element, init_type=int(init_type))

    def reshape(self, args: str | Ids, shape: Ints, debugContext: Name = "") -> str:
        inputs = [args] if isinstance(args, str) else list(args)
        inputs.append(self._draft.add_constant(np.array(shape, np.int64)))
        return AiOnnx(self._draft, self._draft.effective_opset).reshape(inputs, debugContext)

    def depthtospace(self, args: Ids, blocksize: int, mode: str = "DCR", debugContext: Name = "") -> str:
        return self._one("DepthToSpace", args, 1, debugContext, blocksize=blocksize, mode=mode)

    def reverse(self, args: Ids, dimensions: Ints, debugContext: Name = "") -> str:
        return self._one("Reverse", args, 1, debugContext, dimensions=ints(dimensions))

    def slice(self, args: Ids, ends: Ints, starts: Ints, axes: Ints = (), debugContext: Name = "") -> str:
        return self._one("Slice", args, 1, debugContext, ends=ints(ends), starts=ints(starts), axes=ints(axes))

    def subsample(self, args: Ids, strides: Ints, debugContext: Name = "") -> str:
        if any(stride <= 0 for stride in strides):
            raise popart_exception("Strides invalid. 0 stride at index " + str([s <= 0 for s in strides].index(True)))
        return self._one("Subsample", args, 1, debugContext, strides=ints(strides))

    def dynamicslice(self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Name = "") -> str:
        window = {"axes": ints(axes), "sizes": ints(sizes), "noOverlap": int(noOverlap)}
        return self._one("DynamicSlice", args, (2, 3), debugContext, **window)

    def dynamicupdate(self, args: Ids, axes: Ints, sizes: Ints, noOverlap: int = 0, debugContext: Name = "") -> str:
        window = {"axes": ints(axes), "sizes": ints(sizes), "noOverlap": int(noOverlap)}
        return self._one("DynamicUpdate", args, 3, debugContext, **window)

    def dynamicadd(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Name = "") -> str:
        return self._one("DynamicAdd", args, 3, debugContext, axes=ints(axes), sizes=ints(sizes))

    def dynamiczero(self, args: Ids, axes: Ints, sizes: Ints, debugContext: Name = "") -> str:
        return self._one("DynamicZero", args, 2, debugContext, axes=ints(axes), sizes=ints(sizes))

    def sequenceslice(self, args: Ids, zeroUnused: int = 0, debugContext: Name = "") -> str:
        return self._one("SequenceSlice", args, 5, debugContext, zeroUnused=int(zeroUnused))

    def groupedgather(self, args: Ids, axis: int = 0, group_size: int = 1, debugContext: Name = "") -> str:
        return self._one("GroupedGather", args, 2, debugContext, axis=axis, group_size=group_size)

    def scatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        enable_index_broadcast: int = 1,
        debugContext: Name = "",
    ) -> str:
        return self.groupedscatterreduce(args, axis_size, axis, reduction, 1, enable_index_broadcast, debugContext)

    def groupedscatterreduce(
        self,
        args: Ids,
        axis_size: int,
        axis: int = -1,
        reduction: ScatterReduction = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Name = "",
    ) -> str:
        attributes = {"axis_size": axis_size, "axis": axis, "reduction": reduction_name(reduction)}
        attributes |= {"group_size": group_size, "enable_index_broadcast": int(enable_index_broadcast)}
        return self._one("ScatterReduce", args, (2, 3), debugContext, **attributes)

    def sort(
        self, args: Ids, axis: int = -1, descending: int = 0, stable: int = 0, debugContext: Name = ""
    ) -> list[str]:
        return self._add("Sort", args, 1, debugContext, 2, axis=axis, descending=int(descending), stable=int(stable))

    def reducemedian(
        self, args: Ids, axes: Ints | None = None, keepdims: int = 1, debugContext: Name = ""
    ) -> list[str]:
        return self._add("ReduceMedian", args, 1, debugContext, 2, axes=ints(axes), keepdims=int(keepdims))

    def bucketize(self, args: Ids, right: int = 0, debugContext: Name = "") -> str:
        return self._one("Bucketize", args, 2, debugContext, right=int(right))

    def tensorremap(self, args: Ids, remap_type: int = 0, debugPrefix: Name = "") -> str:
        return self._one("TensorRemap", args, (1, 2), debugPrefix, remap_type=int(remap_type))
