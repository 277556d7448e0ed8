"""Shifts. As in ONNX, a distance past the type's width leaves only the sign."""

import numpy as np

from ipucompiler.ops.elementwise import Rates, elementwise

elementwise("ShiftLeft", np.left_shift, Rates(7, 7))
elementwise("ShiftRight", np.right_shift, Rates(7, 7))
