"""A real Dask cluster on 127.0.0.1: a scheduler and two worker processes, started as users start them."""

import json
import subprocess
import sys
import time

import distributed
import onnx
import pandas as pd
import pytest

import ipusim
from command_line import ipusim_command
from ipusim.studies import executors
from small_graphs import chain

LOCAL = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        while not (self.folder / "scheduler.json").exists() or not (
            text := (self.folder / "scheduler.json").read_text()
        ):
            assert self.scheduler.poll() is None
            time.sleep(0.05)
        self.address = json.loads(text)["address"]

    def start(self, *words):
        command = [sys.executable, "-m", "dask", *words, *LOCAL]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def add_workers(self, count):
        workers = [self.start("worker", self.address, "--nthreads", "1", "--no-nanny") for _ in range(count)]
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)
        return workers


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The workers' folder is not the sweep's, so they cannot read its files.
    (tmp_path / "remote").mkdir()
    started = Cluster(tmp_path / "remote")
    yield started
    for process in started.processes:
        process.kill()
        process.wait()


def test_a_cluster_gives_the_rows_of_a_serial_sweep_even_if_a_worker_is_killed(cluster):
    workers = cluster.add_workers(2)
    onnx.save(chain(4), "model.onnx")
    words = "sweep", "model.onnx", "--tiles-per-ipu", "4:9", "--memory-proportion", "0.01,0.5"
    assert ipusim_command(*words, "--scheduler", cluster.address, "--csv", "cluster.csv").status == 0
    assert ipusim_command(*words, "--workers", 1, "--csv", "serial.csv").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("cluster.csv"), pd.read_csv("serial.csv"))

    killed_at = []

    def kill_a_worker(done, total):
        if done >= 4 and not killed_at:
            workers[0].kill()
            killed_at.append(done)

    grid = {"dims": {"batch": range(1, 25)}, "memory_proportion": [0.3, 0.6]}
    rows = ipusim.sweep("mlp", scheduler=cluster.address, progress=kill_a_worker, **grid)
    assert killed_at[0] < len(rows)
    assert rows == ipusim.sweep("mlp", workers=1, **grid)
    assert not any(row["error"] for row in rows)


def test_a_cluster_that_cannot_work_is_named(cluster, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 1)
    with pytest.raises(ipusim.Error, match="no workers"):
        ipusim.sweep("mlp", scheduler=cluster.address)
    cluster.scheduler.kill()
    cluster.scheduler.wait()
    with pytest.raises(ipusim.Error, match="no Dask scheduler answers"):
        ipusim.sweep("mlp", scheduler=cluster.address)
