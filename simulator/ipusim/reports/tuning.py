"""What `ipusim tune` prints: the gain, and the lines that apply the settings in PopART and PopTorch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType

from ipucompiler.importer.structure import node_name
from ipusim.profile import Profile
from ipusim.reports import words
from ipusim.reports.tables import table, text, verdict
from ipusim.studies.measures import samples_per_second
from ipusim.studies.tune import Tuned


def report(tuned: Tuned) -> RenderableType:
    def row(label: str, profile: Profile) -> list[Any]:
        rate = words.rate(samples_per_second(profile))
        return [label, f"{profile.cycles:,}", rate, words.size(profile.max_tile_bytes), verdict(profile.fits)]

    default, exceptions = _proportions(tuned)
    rows = [row(f"best single proportion, {tuned.single_proportion:g}", tuned.single), row("tuned", tuned.profile)]
    chosen = [f"{label}={value}" for label, value in tuned.chosen.items()]
    if cuts := tuned.options.get("cuts"):
        chosen.append(f"cuts at {' and '.join(cuts)}")
    proportions = f"a proportion of {default:g}" + f", with {len(exceptions)} op(s) set apart" * bool(exceptions)
    return Group(
        table(["", ">cycles", ">samples/s", ">worst tile", "fits"], rows),
        text(f"Chosen from {tuned.compilations:,} compilations: {', '.join([*chosen, proportions])}."),
        text(_gain(tuned), "bold"),
    )


def _gain(tuned: Tuned) -> str:
    if not tuned.profile.fits:
        return "Nothing that was tried fits; these settings come nearest. `ipusim explain` tries other changes."
    if not tuned.single.fits:
        return "It fits, which it does with no single proportion."
    if saved := tuned.single.cycles - tuned.profile.cycles:
        return f"That saves {saved:,} cycles ({saved / tuned.single.cycles:.2%}) on the best single proportion."
    return "No proportion for each op beats the best single one."


def _proportions(tuned: Tuned) -> tuple[float, dict[str, float]]:
    exceptions = dict(tuned.options["memory_proportion"])
    return exceptions.pop("default"), exceptions


def popart_lines(tuned: Tuned) -> Iterator[str]:
    """They use `opts`, a SessionOptions, and `builder`. PopART knows an op by the name of its result."""
    default, exceptions = _proportions(tuned)
    for options in "convolutionOptions", "matmulOptions":
        yield f'opts.{options} = {{"availableMemoryProportion": "{default}"}}'
    for node in tuned.executable.model.proto.graph.node:
        if node.output and (proportion := exceptions.get(node_name(node))):
            yield f"builder.setAvailableMemoryProportion({node.output[0]!r}, {proportion})"
    for ipu, node in enumerate(tuned.options.get("cuts") or (), start=1):
        stage = f", builder.pipelineStage({ipu})" * tuned.executable.options.pipeline
        yield f"# from {node!r} on, build inside: with builder.virtualGraph({ipu}){stage}"
    if tuned.executable.options.recompute:
        yield "opts.autoRecomputation = popart.RecomputationType.Standard"


def poptorch_lines(tuned: Tuned) -> Iterator[str]:
    """They use `opts`, an Options. PopTorch marks a tensor, so each op's line goes in `forward`, where `y` is made."""
    default, exceptions = _proportions(tuned)
    ipus = len(tuned.executable.program.trees)
    yield f"opts.setAvailableMemoryProportion({ {f'IPU{ipu}': default for ipu in range(ipus)} })"
    for ipu, node in enumerate(tuned.options.get("cuts") or (), start=1):
        yield f"poptorch.BeginBlock(layer, ipu_id={ipu})  # the layer that begins with {node!r}"
    by_proportion = defaultdict(list)
    for name, proportion in exceptions.items():
        by_proportion[proportion].append(repr(name))
    for proportion, names in sorted(by_proportion.items()):
        yield f"y = poptorch.set_available_memory(y, {proportion})  # after {', '.join(names)}"
