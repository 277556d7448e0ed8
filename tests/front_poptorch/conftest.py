import os

import pytest
import torch

import poptorch


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("POPTORCH_", "POPLAR_", "IPUSIM_")):
            monkeypatch.delenv(name)
    torch.manual_seed(0)
    yield
    poptorch.setLogLevel("WARN")
