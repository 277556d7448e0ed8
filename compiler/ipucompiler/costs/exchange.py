"""How long an exchange takes."""

import numpy as np

from ipucompiler.target import Fabric


def receive_cycles(received_bytes: np.ndarray, shares_bus: np.ndarray | bool, fabric: Fabric) -> np.ndarray:
    return received_bytes / np.where(shares_bus, fabric.shared_bytes_per_cycle, fabric.bytes_per_cycle)


def exchange_cycles(sent_bytes: np.ndarray, receiving_cycles: np.ndarray, fabric: Fabric) -> np.ndarray:
    """A tile sends and receives at once, so the longer of the two sets its time."""
    busiest_cycles = np.maximum(sent_bytes / fabric.bytes_per_cycle, receiving_cycles)
    return fabric.latency_cycles + np.ceil(busiest_cycles / fabric.efficiency)
