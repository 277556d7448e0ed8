"""Names for what lies in memory, as a reader of the model would put them."""

from ipucompiler.graph import readable
from ipucompiler.program import Buffer, Exchange, Placed, Program, Step, Use


class Names:
    """A buffer is named for what was last written to it."""

    def __init__(self, program: Program) -> None:
        self._tensors = {placed: tensor.name for tensor, placed in reversed(program.lowered.placed.items())}
        self._written: dict[Buffer, str] = {}

    def of_buffer(self, buffer: Buffer) -> str:
        return self._written.get(buffer) or readable(buffer.name)

    def of(self, placed: Placed) -> str:
        """A view that the model does not name goes by what it looks at."""
        if (name := self._tensors.get(placed)) and readable(name) == name:
            return name
        return " + ".join(dict.fromkeys(map(self.of_buffer, placed.buffers)))

    def note_writes(self, step: Step) -> None:
        assert step.op
        for at, placed in enumerate(step.writes):
            if isinstance(step, Exchange):
                name = f"copy of {self.of(step.reads[at])}"
                self._written |= {buffer: name for buffer in placed.buffers if buffer.use is Use.TEMPORARIES}
            elif placed in self._tensors:
                self._written |= dict.fromkeys(placed.buffers, readable(self._tensors[placed]))
            elif step.op.plan and len(placed.shape) > step.op.output.rank:
                self._written |= dict.fromkeys(placed.buffers, f"partial sums of {step.op.name}")
