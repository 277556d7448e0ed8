"""Changes that make a model fit. Each one is compiled and profiled before it is offered."""

import shlex
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ipucompiler.errors import Error
from ipusim.profile import Profile
from ipusim.studies.measures import Row, bound_dims, failure, results
from ipusim.studies.proportions import ProportionSearch
from ipusim.studies.settings import Setup

_MOST_IPUS = 64
_MOST_DIMS = 3
_LOW_PROPORTION = 0.1


@dataclass(frozen=True)
class Remedy:
    change: str
    flags: str
    """What to add to the command line. Empty for a change that takes `ipusim tune`."""
    setup: Setup
    row: Row

    @property
    def fits(self) -> bool:
        return self.row["fits"]


def remedies(profile: Profile) -> list[Remedy]:
    """Every change that was tried: first those that fit, the fastest at the top; then those that do not."""
    trials = _Trials(profile)
    start = Remedy("", "", Setup.of(trials.program), results(profile))
    formats = list(trials.formats(start))
    found = [*trials.proportions(start), *formats, *trials.sizes(start)]
    if not any(remedy.fits for remedy in found):
        # Try the other changes on top of the number format that helps most.
        for leanest in sorted((x for x in formats if not x.row["error"]), key=lambda x: x.row["max_tile_bytes"])[:1]:
            found += [*trials.proportions(leanest), *trials.sizes(leanest)]
    possible = [remedy for remedy in found if not remedy.row["error"]]
    return sorted(possible, key=lambda x: (0, -x.row["samples_per_second"]) if x.fits else (1, x.row["max_tile_bytes"]))


class _Trials:
    def __init__(self, profile: Profile) -> None:
        assert profile.model and profile.program
        self.model, self.program, self.options = profile.model, profile.program, profile.program.options
        self.dims = bound_dims(profile)

    def _check(self, before: Remedy, change: str, flags: str, setup: Setup) -> Remedy:
        try:
            row = results(setup.compile(self.model).profile())
        except Error as error:
            row = failure(str(error))
        both_flags = f"{before.flags} {flags}".strip() if flags else ""
        return Remedy(" and ".join(filter(None, (before.change, change))), both_flags, setup, row)

    def _option(self, before: Remedy, change: str, flags: str, **options: object) -> Remedy:
        return self._check(before, change, flags, before.setup.updated(Setup(options=options)))

    def proportions(self, before: Remedy) -> Iterator[Remedy]:
        search = ProportionSearch(self.model, before.setup, patience=0)
        # A search that has no hope stays at the default, which would show nothing.
        proportion = _LOW_PROPORTION if search.hopeless else search.best_single[0]
        flags = f"--memory-proportion {proportion:g}"
        single = self._option(before, "another proportion", flags, memory_proportion={"default": proportion})
        yield single
        if not single.fits and not search.hopeless:
            tuned = before.setup.with_options(**search.options_of(search.run()))
            yield self._check(before, "a proportion for each op", "", tuned)

    def formats(self, before: Remedy) -> Iterator[Remedy]:
        problems = [op.plan.plan.problem for op in self.program.graph.all_ops() if op.plan]
        if self.options.precision not in ("fp16", "fp8"):
            half = self._option(before, "half precision", "--precision fp16", precision="fp16")
            if half.row["max_tile_bytes"] != before.row["max_tile_bytes"]:
                yield half
                before = half
                if half.fits:
                    return
        if before.change or any((x.inputs, x.partials) == ("half", "float") for x in problems):
            yield self._option(before, "half partials", "--partials half", partials={"default": "half"})

    def sizes(self, before: Remedy) -> Iterator[Remedy]:
        if self.options.train and not self.options.recompute:
            yield self._option(before, "recomputation", "--recompute", recompute=True)
        for name, size in [entry for entry in self.dims.items() if entry[1] > 1][:_MOST_DIMS]:
            yield self._smaller(before, name, size)
        yield from self._more_ipus(before)

    def _smaller(self, before: Remedy, name: str, size: int) -> Remedy:
        """Bisects for a size that fits while the next one does not."""
        tried: dict[int, Remedy] = {}

        def overflows(smaller: int) -> bool:
            flags = f"--dim {shlex.quote(f'{name}={smaller}')}"
            tried[smaller] = self._option(before, f"a smaller {name}", flags, dims={name: smaller})
            return not tried[smaller].fits

        return tried[1] if overflows(1) else tried[bisect_left(range(size), True, lo=2, key=overflows) - 1]

    def _more_ipus(self, before: Remedy) -> Iterator[Remedy]:
        """Doubles the count until the model fits, or until that stops helping."""
        count, last = self.program.device.num_ipus, before
        while not last.fits and (count := 2 * count) <= _MOST_IPUS * self.options.replicas:
            setup = replace(before.setup, figures={"num_ipus": count})
            more = self._check(before, "more IPUs", f"--num-ipus {count}", setup)
            if more.row["error"] or more.row["max_tile_bytes"] >= last.row["max_tile_bytes"]:
                break
            last = more
        if last is not before:
            yield last
