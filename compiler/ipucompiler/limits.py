"""Sizes past which input is refused at once. All lie far above real use."""

OPS = 500_000
TILES_PER_IPU = 65_536
IPUS = 4_096
TENSOR_ELEMENTS = 2**40
TENSOR_RANK = 24
AXIS_ELEMENTS = 2**24
"""For the kernel, strides and pads of a window, and for an axis whose elements are listed one by one."""
ITERATIONS = 10**9
SETTINGS_FILE_BYTES = 16 * 2**20
