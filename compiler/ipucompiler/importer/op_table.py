"""The table of ops in docs/ops.md. `python -m ipucompiler.importer.op_table` prints it."""

from collections import defaultdict

import onnx

from ipucompiler.importer.nodes import converters
from ipucompiler.importer.support import route


def op_table() -> str:
    newest = {(schema.domain, schema.name): schema.since_version for schema in onnx.defs.get_all_schemas()}
    rows = defaultdict(list)
    for domain, op_type in sorted({*newest, *converters()}):
        rows[domain, route(domain, op_type, newest.get((domain, op_type), 1)) or "refused"].append(op_type)
    lines = [f"| {domain or 'ai.onnx'} | {how} | {', '.join(ops)} |" for (domain, how), ops in sorted(rows.items())]
    return "\n".join(["| domain | route | ops |", "|---|---|---|", *lines])


if __name__ == "__main__":
    print(op_table())
