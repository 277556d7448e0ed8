"""What it costs when a vertex reads along another axis than the one that is contiguous in memory."""

import numpy as np

from ipucompiler.graph import Phase
from ipucompiler.target import Device

_WORD_BYTES = 4


def regroup_cycles(elements: np.ndarray, element_bytes: int, phase: Phase, device: Device) -> np.ndarray:
    """The library plans its own backward passes, and transposes for them in blocks.

    Between forward ops, the copy goes element by element, and one narrower than a word must be merged into one.
    """
    one_by_one = phase is Phase.FORWARD and element_bytes < _WORD_BYTES
    return 250 + elements * (device.subword_copy_cycles if one_by_one else device.block_copy_cycles)
