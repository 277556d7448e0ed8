"""The lines of the terminal report that are about a system of several IPUs."""

import shlex
from collections.abc import Iterator
from typing import Any

from ipucompiler.errors import printable
from ipusim.reports import words

_IPUS_SHOWN = 16


def system_facts(profile: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if not (system := profile.get("system")):
        return
    per_replica, replicas = system["ipus_per_replica"], profile["replicas"]
    if per_replica > 1 or replicas > 1:
        how = f", {'pipelined' if system['pipelined'] else 'taking turns'}" * (per_replica > 1)
        yield "System", f"{replicas} replica{'s' * (replicas > 1)} of {per_replica} IPU{'s' * (per_replica > 1)}{how}"
    if system["cuts"]:
        yield "Cuts", " ".join(f"--cut {shlex.quote(printable(cut))}" for cut in system["cuts"])
    if per_replica > 1:
        slowest = system["slowest_stage"]
        yield "Slowest", f"stage {slowest['stage']} on IPU {slowest['ipu']}: {slowest['cycles']:,} cycles a micro-batch"
        shown = system["ipus"][: min(per_replica, _IPUS_SHOWN)]
        shares = ", ".join(f"IPU {ipu['ipu']} {ipu['idle_share']:.0%}" for ipu in shown)
        yield "Idle", shares + ", ..." * (per_replica > _IPUS_SHOWN)
    if len(system["ipus"]) > 1 and system["links"]:
        busiest = max(system["links"], key=lambda link: link["busy_share"])
        yield "Busiest link", f"{busiest['name']}, {busiest['busy_share']:.0%} of the time"
    if system["streaming_bytes"]:
        yield "Off chip", f"{words.size(system['streaming_bytes'])} in streaming memory"
