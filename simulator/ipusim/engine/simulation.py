"""Runs a Program on SimPy. IPUs and their I/O tiles are processes, and links are resources."""

import math
from collections.abc import Sequence

from ipucompiler.errors import Error
from ipucompiler.program import Program, Step
from ipusim.engine.actors import Ipu, Setting
from ipusim.engine.fast_forward import FastForward
from ipusim.engine.routes import Group, Routes, link_name
from ipusim.engine.timeline import Timing
from ipusim.engine.work import gather_work
from ipusim.engine.world import World


def simulate(program: Program, shortcuts: bool = True) -> Timing:
    """Without `shortcuts`, every trip of every replica is simulated. The result is the same."""
    routes, timing = Routes(program), Timing(program.device)
    trees = [gather_work(tree, program.device) for tree in program.trees]
    kinds = routes.alike_groups() if shortcuts else [[list(range(program.options.replicas))]]
    # Only rings join one group to another. Without them each has a world, and a period, of its own.
    for together in [kinds] if routes.ring_ipus else [[kind] for kind in kinds]:
        simulated = sorted(replica for groups in together for replica in groups[0])
        setting = _run(routes, trees, simulated, shortcuts, timing)
        teams = dict(zip(simulated, setting.replicas, strict=True))
        for groups in together:
            for group in groups:
                for replica, model in zip(group, groups[0], strict=True):
                    _record(timing, setting, replica, model, teams[model])
        for ring in routes.rings.values():
            for hop in dict.fromkeys(ring.hops):
                timing.links.setdefault(link_name(hop), []).append(setting.world.link_tracks[ring])
    timing.ipus = dict(sorted(timing.ipus.items()))
    return timing


def _run(routes: Routes, trees: Sequence[Sequence[Step]], replicas: Group, shortcuts: bool, timing: Timing) -> Setting:
    world = World()
    fast_forward = FastForward(world)
    setting = Setting(world, routes, routes.ring_claims(replicas), fast_forward.on_trip, [])
    for replica in replicas:
        team: list[Ipu] = []
        team += [Ipu(index, routes.program.ipus_of(replica), team, setting, tree) for index, tree in enumerate(trees)]
        setting.replicas.append(team)

    env = world.env
    while env.peek() < math.inf:
        env.step()
        if shortcuts and fast_forward.due and env.peek() > env.now:
            fast_forward.look()
    if any(ipu.process.is_alive for team in setting.replicas for ipu in team):
        raise Error(f"the program deadlocks at cycle {world.elapsed_cycles:,}: {'; '.join(world.who_waits())}.")
    timing.total_cycles = max(timing.total_cycles, world.elapsed_cycles)
    timing.extrapolated |= fast_forward.extrapolated
    return setting


def _record(timing: Timing, setting: Setting, replica: int, model: int, team: Sequence[Ipu]) -> None:
    """`team` are the IPUs of the replica `model`, which was simulated and behaves as this one does."""
    routes = setting.routes
    for number, ipu in zip(routes.program.ipus_of(replica), team, strict=True):
        timing.ipus[number] = ipu.track
        for index, (step, tiles) in enumerate(ipu.io_tiles.items()):
            timing.io_tiles[f"IPU {number} I/O tiles {index} ({'in' if step.writes else 'out'})"] = tiles.track
    for link, simulated in zip(routes.links_of[replica], routes.links_of[model], strict=True):
        timing.links[link_name(link)] = [setting.world.link_tracks[simulated]]
