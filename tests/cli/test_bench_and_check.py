"""`bench mx` and `check`."""

import json
import re

import pytest

BENCH = "bench", "mx", "--device", "cpu"


def rows_of(moekit, *options):
    return json.loads(moekit.succeeds(*BENCH, "--json", *options))["rows"]


def test_defaults_cross_two_pairs_of_distributions_with_both_input_types(moekit):
    rows = rows_of(moekit, "-s", "3,48,256")
    assert [(row["data_init"], row["scale_init"], row["intype"]) for row in rows] == [
        (*pair, intype)
        for pair in (("constant", "constant"), ("uniform", "auto"))
        for intype in ("a8w8", "a8w4")
    ]
    for row, weight_bytes in zip(rows, (48 * 256, 48 * 128) * 2, strict=True):
        assert (row["err"], row["result"], row["apre"]) == (0, "pass", 1)
        assert row["TFLOPS"] == pytest.approx(2 * 3 * 48 * 256 / row["us"] / 1e6)
        moved = 3 * 256 + weight_bytes + (3 + 48) * 8 + 2 * 3 * 48
        assert row["TB/s"] == pytest.approx(moved / row["us"] / 1e6)


def test_every_distribution_and_layout_is_right(moekit):
    data = "constant", "uniform", "gaussian", "trig", "random"
    scales = "random", "auto", "pow2_binomial", "constant", "random"
    options = "--data-init", *data, "--scale-init", *scales, "--apre", 0, 1
    rows = rows_of(moekit, "--mode", "func", "-s", "35,144,384", *options)
    assert [(row["result"], row["us"]) for row in rows] == [("pass", None)] * 20


def test_profile_prints_a_table_and_writes_a_trace(moekit):
    trace = moekit.outputs / "trace.json"
    options = "--intype", "a8w4", "--data-init", "trig", "-s", "2,16,128", "--trace", trace
    printed = moekit.succeeds(*BENCH, "--mode", "profile", *options)
    assert len(re.findall(r"\| a8w4 +\| 2 \| 16 \| 128 .* pass", printed)) == 2
    slices = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(slices) >= 2
    assert all(event["dur"] > 0 and event["args"]["K"] == 128 for event in slices)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["-s", "2,16,128", "2,1073741824,16384"], ["2,1073741824,16384", "GB of memory"]),
        (["-s", "2,24,128"], ["`n`", "multiple of 16", "24"]),
        (["-s", "2,16"], ["three positive sizes"]),
        (["--data-init", "trig", "trig", "trig"], ["as many values"]),
        (["--kernel", "fastest"], ["fastest"]),
        (["-s", "2,16,128", "--trace", "t.json"], ["--trace", "--mode profile"]),
    ],
)
def test_refusals(moekit, options, saying):
    moekit.fails(*BENCH, *options, saying=saying)


def test_check_reports_each_case(moekit):
    printed = moekit.succeeds("check", "--device", "cpu", "runtime::")
    assert re.search(r"runtime::copies +ok", printed)
    assert re.search(r"runtime::graph +skipped: .*no graphs", printed)
    assert f"{printed.count(' ok')} passed, 0 failed" in printed
    moekit.fails("check", "--device", "cpu", "no_such_case", saying=["no_such_case"])
    moekit.fails("check", "--device", "cpu", "runtime::graph", saying=["every case was skipped"])


def test_fp8_is_checked_timed_and_explained(moekit):
    command = "bench", "fp8", "--device", "cpu", "-s", "3,48,272", "130,16,16"
    rows = json.loads(moekit.succeeds(*command, "--json", "--explain", "--batch-invariant"))["rows"]
    assert [(row["M"], row["result"]) for row in rows] == [(3, "pass"), (130, "pass")]
    assert rows[0]["TFLOPS"] == pytest.approx(2 * 3 * 48 * 272 / rows[0]["us"] / 1e6)
    assert rows[0]["explanation"].startswith(rows[0]["kernel"])
    assert "row 2: " in moekit.succeeds(*command, "--explain")
    assert "row 2: " not in moekit.succeeds(*command)
    moekit.fails(*command, "2,24,128", saying=["2,24,128", "multiple of 16"])
    moekit.fails(*command, "2,1073741824,16384", saying=["GB of memory"])
    moekit.fails(*command, "--kernel", "fastest", saying=["fastest"])


def test_moe_explains_its_kernel(moekit):
    command = "moe", "--device", "cpu", "--tokens", 1, "--explain"
    assert "kernel  composed ranks first" in moekit.succeeds(*command)
    assert "kernel  composed was forced" in moekit.succeeds(*command, "--kernel", "composed")
