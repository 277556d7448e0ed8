import pytest

import ipusim
from ipusim import Device


@pytest.mark.parametrize(
    ("name", "formats", "published_tflops"),
    [
        ("mk1", ("half", "half"), 124.5),
        ("mk1", ("float", "float"), 31.1),
        ("mk2", ("half", "half"), 250),
        ("mk2", ("float", "float"), 62.5),
        ("bow", ("half", "half"), 350),
        ("bow", ("float", "float"), 87.1),
        ("c600", ("half", "half"), 280),
        ("c600", ("float", "float"), 70),
        ("c600", ("quarter", "half"), 560),
    ],
)
def test_each_chip_reproduces_its_published_peak(name, formats, published_tflops):
    assert Device.load(name).peak_flops(*formats) == pytest.approx(published_tflops * 1e12, rel=0.01)


def write(folder, text, name="mine.toml", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def test_a_file_extends_a_built_in_device_or_its_neighbour(tmp_path):
    write(tmp_path, 'extends = "bow"\ntile_bytes = 1_000_000\n[exchange]\nbytes_per_cycle = 8', "base.toml")
    device = Device.load(
        write(tmp_path, 'extends = "base.toml"\nmatrix_unit.half_half.out_channels = 32'), tiles_per_ipu=64
    )
    assert (device.name, device.tile_bytes, device.clock_hz, device.tiles_per_ipu) == ("mine", 10**6, 1.85e9, 64)
    assert (device.exchange.bytes_per_cycle, device.matrix_unit.half_half.macs_per_cycle) == (8, 128)
    assert device.exchange.sync_cycles == Device.load("bow").exchange.sync_cycles


def test_a_file_as_windows_saves_it(tmp_path):
    assert Device.load(write(tmp_path, 'extends = "mk2"\r\nworkers = 4\r\n', encoding="utf-8-sig")).workers == 4


@pytest.mark.parametrize(
    "figures",
    [
        {"clock_hz": 2e9},
        {"tiles_per_ipu": 2944},
        {"exchange.bytes_per_cycle": 16},
        {"matrix_unit.float_float.cycles_per_position": 2},
    ],
)
def test_better_hardware_is_faster(figures):
    base, better = (Device.load("mk2", **changes) for changes in ({}, figures))
    seconds = [ipusim.compile("matmul:2048x2048x2048", d, host_io=False).profile().seconds for d in (base, better)]
    assert seconds[1] < seconds[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "mk2"\ntile_byte = 5', "'tile_byte'. Did you mean 'tile_bytes'"),
        ('extends = "mk2"\n[exchange]\nsync_cycle = 5', "Did you mean 'exchange.sync_cycles'"),
        ('extends = "mk2"\ntiles_per_ipu = 0', "tiles_per_ipu cannot be 0"),
        ('extends = "mk2"\ntiles_per_ipu = true', "tiles_per_ipu cannot be True"),
        ('extends = "mk2"\ntiles_per_ipu = 10_000_000', "65536"),
        ('extends = "mk2"\nclock_hz = nan', "clock_hz cannot be nan"),
        ('extends = "mk3"', "unknown device 'mk3'"),
        ('extend = "mk2"', "Did you mean 'extends'"),
        ('extends = "mine.toml"', "extends itself"),
        ('format_version = 2\nextends = "mk2"', "format_version 2"),
        ("tiles_per_ipu = 4", "'tile_bytes' is missing"),
        ("tiles_per_ipu = ", "mine.toml is not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ipusim.Error, match=message):
        Device.load(write(tmp_path, text))
