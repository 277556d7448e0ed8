import json

import pytest

import ipusim
from command_line import ipusim_command
from ipusim.accuracy.measurements import PUBLISHED, read_measurements
from ipusim.models import networks
from oracles import Net

# The median, 90th-percentile and worst error that each set may reach.
ALLOWED = {
    ("bow-matmul", "throughput"): (0.05, 0.15, 0.25),
    ("c600-resnet50", "throughput"): (0.10, 0.25, 0.25),
    ("c600-bert", "throughput"): (0.10, 0.25, 0.25),
    ("poplibs-gemm", "cycles"): (0.10, 0.30, 0.35),
    ("poplibs-fc", "cycles"): (0.10, 0.25, 0.65),
    ("poplibs-conv", "cycles"): (0.10, 0.25, 1.2),
    ("poplibs-fc", "total_memory"): (0.20, 5, 10),
    ("poplibs-conv", "total_memory"): (0.20, 0.55, 0.8),
}


def test_accuracy_on_the_published_figures_does_not_get_worse():
    result = ipusim.validate()
    found = {(one.set, one.metric): (one.median_error, one.p90_error, one.worst_error) for one in result.summaries}
    assert result.skipped == []
    for key, allowed in ALLOWED.items():
        assert all(error <= limit for error, limit in zip(found[key], allowed, strict=True)), (key, found[key])


def test_every_published_figure_names_its_source():
    assert all("@" in row.cells["source"] for row in read_measurements(PUBLISHED))


@pytest.mark.parametrize(
    ("model", "dims", "fits"),
    [
        ("resnet50", {"batch": 48}, True),
        ("resnet50", {"batch": 192}, False),
        ("bert-base", {"batch": 8, "sequence": 256}, True),
        ("bert-base", {"batch": 64, "sequence": 256}, False),
    ],
)
def test_the_verdict_is_right_a_factor_of_two_from_the_measured_limit(model, dims, fits):
    """On a C600, ResNet-50 just fits at batch 96, and BERT-base fits at 16 but not at 32."""
    assert ipusim.compile(model, "c600", precision="fp16", partials="half", dims=dims).profile().fits == fits


def test_a_small_convolution_ignores_the_proportion():
    net = Net()
    net.op("Conv", net.input(1, 4, 302, 499), net.weight(4, 4, 3, 3), pads=[1] * 4)
    assert len({ipusim.compile(net.model(), "mk1", memory_proportion=p).profile().cycles for p in (0.1, 0.5, 0.9)}) == 1


def test_resnet18_training_has_the_measured_curve():
    model = networks.resnet("resnet18", (2, 2, 2, 2), bottleneck=False, norm_groups=32)
    options = {"precision": "fp16", "train": "sgd", "dims": {"batch": 8}, "host_io": False}
    at = {p: ipusim.compile(model, "mk1", memory_proportion=p, **options).profile() for p in (0.1, 0.5, 0.6, 1.0)}
    assert at[0.1].cycles > at[0.6].cycles and at[0.1].max_tile_bytes < at[0.6].max_tile_bytes
    assert max(at[p].cycles for p in (0.5, 0.6, 1.0)) <= 1.02 * min(profile.cycles for profile in at.values())


def test_a_verdict_near_the_limit_says_so():
    needed = ipusim.compile("mlp").profile().max_tile_bytes
    for room, close in (1.02, True), (0.98, True), (2, False), (0.5, False):
        profile = ipusim.compile("mlp", ipusim.Device.load("mk2", tile_bytes=int(room * needed))).profile()
        assert ("within the model's error" in " ".join(str(profile).split())) == close


PLAIN = "device,m,k,n,dtype,metric,value,unit\nbow,1024,1024,256,fp16,throughput,89.9,TFLOP/s\n"


def validate_text(tmp_path, text):
    (tmp_path / "mine.csv").write_bytes(text.encode())
    return ipusim_command("validate", tmp_path / "mine.csv", "--json", "-")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";").replace("89.9", "89,9"),
        PLAIN.replace(",", "\t"),
        "My Bow runs\n\n" + PLAIN.replace("device", " Device ").replace("bow", "Bow") + ",,,,,,,\n",
        PLAIN.replace("256", "256.0").replace("89.9", '"8.99E+01"'),
        PLAIN.replace("1024", '"1,024"').replace("unit", "unit,amp").replace("/s", "/s,n/a"),
    ],
)
def test_measurements_read_the_same_however_they_were_saved(tmp_path, text):
    [clean], [saved] = (json.loads(validate_text(tmp_path, one).out)["comparisons"] for one in (PLAIN, text))
    assert saved == clean
    assert clean["measured"] == 89.9


def test_a_decimal_comma_after_a_zero_is_no_thousands_mark(tmp_path):
    [row] = json.loads(validate_text(tmp_path, PLAIN.replace(",", ";").replace("89.9", "0,125")).out)["comparisons"]
    assert row["measured"] == 0.125


def test_a_model_with_fixed_shapes_needs_no_batch(tmp_path):
    net, path = Net(), tmp_path / "m.onnx"
    net.op("Relu", net.input(6, 64))
    path.write_bytes(net.model().SerializeToString())
    done = validate_text(tmp_path, f"device,model,metric,value,unit\ntiny,{path},throughput,1,samples/s\n")
    expected = 6 * ipusim.compile(path, "tiny", host_io=False).profile().micro_batches_per_second
    assert json.loads(done.out)["comparisons"][0]["predicted"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("metric", "what"), "row 1: the header lacks the column 'metric'"),
        (PLAIN.replace(",k,", ",j,"), "row 2: the column 'k' is missing"),
        (PLAIN.replace("bow", "bov"), "row 2: unknown device 'bov'"),
        (PLAIN.replace("89.9", '"1,024"'), "could be a decimal"),
        (PLAIN.replace("89.9", "89,9"), "more cells than the header"),
        (PLAIN.replace("89.9", "fast"), "row 2: value is 'fast'"),
        (PLAIN.replace("TFLOP/s", "TOPS"), "row 2: throughput cannot be in 'tops'"),
        (PLAIN.replace("throughput", "fits"), "row 2: the value of 'fits' is '89.9'"),
        (PLAIN.replace("89.9", "9" * 400), "row 2: value is '999"),
        (PLAIN.splitlines()[0], "no measurements"),
    ],
)
def test_bad_measurements_are_named_with_their_row(tmp_path, text, message):
    done = validate_text(tmp_path, text)
    assert done.status == 2 and message in done.err
