"""The compiler's own ops, by family. Each op's shape rule, kernel, lowering and gradient stand together.

ONNX's much larger set is composed from these by `ipucompiler.importer`.
"""
