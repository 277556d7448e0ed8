import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("IPUSIM_DEVICE", "IPUSIM_REPORT", "IPUSIM_VALUES", "POPLAR_ENGINE_OPTIONS", "POPART_DOT_CHECKS"):
        monkeypatch.delenv(name, raising=False)
