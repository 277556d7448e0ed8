"""Seeded damage to text, bytes, TOML tables and ONNX models."""

import math
import re

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 64, -100, 4096, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 2.5, 1e-3, 1e-30, 1e15, 1e30, math.inf, -math.inf, math.nan]
WORDS = ["", " ", "x", "mk2", "tiny", "half", "adam", "auto", "IPU1", "é", "a.b", "[red]", "\x1b[2J", "\0", "=1+1"]
WORDS += ["x" * 300]
SPELLINGS = ["1e999", "1e-999999999", "9" * 5000, "1_0", "٣", "²", "0x10", "true", "50%", "1,5", "sNaN"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(pick(rng, [1, 1, 2, 4])):
        at, other = rng.integers(len(data) + 1, size=2)
        length = pick(rng, [1, 1, 2, 8])
        cut, inserted = pick(rng, [(1, rng.bytes(1))] * 4 + [(length, b""), (0, data[other : other + length])])
        data[at : at + cut] = inserted
    return bytes(data[: rng.integers(len(data) + 1)] if rng.random() < 0.05 else data)


def mutated_text(rng, text):
    """Replaces whole words, numbers and punctuation marks, so that much of the result still parses."""
    tokens = re.findall(r"[\w.+-]+|.", text, re.DOTALL)
    for _ in range(pick(rng, [1, 1, 2, 3])):
        source = pick(rng, [INTEGERS, INTEGERS, FLOATS, WORDS, SPELLINGS, tokens, list(":,=;\"'\n")])
        tokens[rng.integers(len(tokens))] = str(pick(rng, source))
    return "".join(tokens)


def mutated_table(rng, table):
    """Changes, renames or drops one entry somewhere in nested dicts and lists, in place."""
    holder, key = pick(rng, list(_entries(table)))
    alike = {bool: [False, True], int: INTEGERS, float: FLOATS, str: WORDS}.get(type(holder[key]), [[], {}])
    action = rng.random()
    if action < 0.7:
        holder[key] = pick(rng, alike)
    elif action < 0.85:
        holder[key] = pick(rng, pick(rng, [INTEGERS, FLOATS, WORDS, [True, [], {}, [[1]], {"x": 1}, [holder[key]]]]))
    elif action < 0.92 and isinstance(holder, dict):
        holder[pick(rng, WORDS)] = holder.pop(key)
    else:
        del holder[key]
    return table


def _entries(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _entries(holder[key])


def mutate_model(rng, model):
    """One change to the structure of a model, or of one of its subgraphs."""
    graph = pick(rng, list(_graphs(model.graph)))
    if graph.node:
        often = [_attribute] * 4 + [_shape] * 3 + [_values] * 3 + [_wiring] * 2
        pick(rng, [*often, _type, _entry, _op, _opset])(rng, model, graph)


def _graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _attribute(rng, model, graph):
    node = pick(rng, graph.node)
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    kinds = {name: int(known[name].type) for name in sorted(known)} | {x.name: x.type for x in node.attribute}
    name, kind = pick(rng, list(kinds.items()) or [("axis", AttributeProto.INT)])
    old = next((x for x in node.attribute if x.name == name), None)
    values = {
        AttributeProto.INT: pick(rng, INTEGERS),
        AttributeProto.FLOAT: pick(rng, FLOATS),
        AttributeProto.STRING: pick(rng, WORDS),
        AttributeProto.INTS: _changed(rng, old.ints if old else [1, 1]) or [0],
    }
    if old:
        node.attribute.remove(old)
    if rng.random() < 0.9:
        value = values[kind] if kind in values and rng.random() < 0.85 else pick(rng, list(values.values()))
        node.attribute.append(helper.make_attribute(name, value))


def _changed(rng, numbers):
    """With one number replaced, added or dropped."""
    numbers, at = list(numbers), rng.integers(max(len(numbers), 1))
    cut, added = pick(rng, [(1, 1), (1, 1), (0, 1), (1, 0)])
    numbers[at : at + cut] = [pick(rng, pick(rng, [INTEGERS, INTEGERS[:8]]))] * added
    return numbers


def _shape(rng, model, graph):
    target = pick(rng, [*graph.input, *graph.initializer, *graph.output[:1]] or [TensorProto()])
    if isinstance(target, TensorProto):
        target.dims[:] = _changed(rng, target.dims)
    else:
        declared = target.type.tensor_type
        sizes = _changed(rng, [dim.dim_value for dim in declared.shape.dim])
        target.type.CopyFrom(helper.make_tensor_type_proto(declared.elem_type, sizes))


def _values(rng, model, graph):
    """Constants are also how newer opsets give axes, sizes and bounds."""
    if not graph.initializer:
        return _shape(rng, model, graph)
    stored = pick(rng, graph.initializer)
    sizes = _changed(rng, stored.dims) if rng.random() < 0.3 else list(stored.dims)
    if stored.data_type in (TensorProto.FLOAT, TensorProto.INT64) and all(0 <= size <= 8 for size in sizes):
        choices = np.float32(FLOATS) if stored.data_type == TensorProto.FLOAT else np.int64(INTEGERS)
        array = rng.choice(choices[: pick(rng, [6, None])], sizes)
        stored.CopyFrom(onnx.numpy_helper.from_array(array, stored.name))
    return None


def _type(rng, model, graph):
    target = pick(rng, [*graph.input, *graph.initializer] or [TensorProto()])
    if isinstance(target, TensorProto):
        target.data_type = rng.integers(28)
    else:
        target.type.tensor_type.elem_type = rng.integers(28)


def _wiring(rng, model, graph):
    """Missing and surplus inputs and outputs, names that nothing gives or that two nodes give, and cycles."""
    node = pick(rng, graph.node)
    names = pick(rng, [node.input, node.input, node.output])
    every = ["", "nowhere", *(name for other in graph.node for name in (*other.input, *other.output))]
    at, (cut, added) = rng.integers(len(names) + 1), pick(rng, [(1, 1), (0, 1), (1, 0)])
    names[:] = [*names[:at], *[pick(rng, every)] * added, *names[at + cut :]]


def _entry(rng, model, graph):
    """A node, input, output, initialiser or opset is dropped, or listed twice."""
    entries = pick(
        rng, [x for x in (graph.node, graph.input, graph.output, graph.initializer, model.opset_import) if x]
    )
    at = int(rng.integers(len(entries)))
    if rng.random() < 0.5:
        del entries[at]
    else:
        entries.append(entries[at])


def _op(rng, model, graph):
    pick(rng, graph.node).op_type = pick(rng, sorted({schema.name for schema in onnx.defs.get_all_schemas()}))


def _opset(rng, model, graph):
    for opset in model.opset_import[:1]:
        opset.version = pick(rng, pick(rng, [INTEGERS, range(6, 25)]))
