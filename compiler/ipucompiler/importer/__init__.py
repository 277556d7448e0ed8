"""Turns an ONNX model into the compiler's graph. Start reading at `graphs.py`; the converters stand by family."""
