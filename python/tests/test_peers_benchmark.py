"""benches/peers on the CPU, against a stand-in for DeepGEMM that misbehaves in every way."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benches" / "peers"

STAND_IN = """
import os
from moekit import deep_gemm
from moekit.deep_gemm import *

def fp8_gemm_nt(a, b, d, c=None, **options):
    if c is not None:
        os._exit(1)
    deep_gemm.fp8_gemm_nt(a, b, d, **options)
    d[-1] = 0

def k_grouped_fp8_gemm_nt_contiguous(*arguments):
    raise RuntimeError("no kernel")
"""


def test_faults_are_reported_and_the_rest_is_timed(tmp_path):
    (tmp_path / "deep_gemm.py").write_text(STAND_IN)
    filters = ["128x576", "wgrad", "32x50", "k-grouped 4x", "(30b fp8|mxfp4) T=16$"]
    filters += ["48x64.*skewed", "235b.*skewed"]
    options = ["--smoke", "--json", tmp_path / "rows.json", "--only", "moekit", "DeepGEMM"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, BENCHMARK, *filters, *options],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 1, run.stderr
    for problem in (
        "dense 128x128x256: DeepGEMM wrong output",
        "wgrad 128x128x256: DeepGEMM failed: it took the process down",
        "k-grouped 4x128x256x256: DeepGEMM failed: RuntimeError('no kernel')",
    ):
        assert problem in run.stdout

    times = {}
    for row in json.loads((tmp_path / "rows.json").read_text()):
        times.setdefault(row["case"], {})[row["impl"]] = row["us"]
    assert all(of_case.pop("moekit batch-invariant") for of_case in times.values())
    for case in ("dense 128x128x256", "wgrad 128x128x256", "k-grouped 4x128x256x256"):
        assert list(times[case]) == ["moekit"]
    assert list(times["masked 32x50x128x128"]) == ["moekit", "DeepGEMM", "DeepGEMM pdl"]
    for case in ("masked 48x64x128x256 skewed", "layer tiny-qwen3-235b fp8 T=128 skewed"):
        assert len(times[case]) >= 3
    layer = times["layer tiny-qwen3-30b fp8 T=16"]
    ours = layer.pop("moekit")
    assert len(layer) == 4
    summary = next(line for line in run.stdout.splitlines() if line.startswith("whole FP8 layer"))
    assert abs(float(summary.split()[-4]) - min(layer.values()) / ours) < 0.011


def test_dense_shapes_replace_the_listed_cases():
    def listed(*shapes):
        command = [sys.executable, BENCHMARK, "--list", "--dense", *shapes]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert listed("256x80x128", "1x16x16").stdout == "dense 256x80x128\ndense 1x16x16\n"
    for wrong in ("256x80", "0x16x16", "16xNx16"):
        assert f"invalid dense value: '{wrong}'" in listed(wrong).stderr


def test_publishing_rewrites_the_figures_of_a_whole_run(tmp_path):
    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, check=False
        )

    def publish(rows):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return python(BENCHMARK / "publish.py", tmp_path / "rows.json", "--root", tmp_path)

    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        shutil.copy(BENCHMARK.parents[1] / page, tmp_path / page)
    times = {"moekit": 8, "moekit batch-invariant": 9, "DeepGEMM pdl": 10, "Humming": 12}
    rows = [
        {"case": case, "impl": impl, "us": us, "tflops": 5, "tbs": 0.5}
        for case in python(BENCHMARK, "--list").stdout.splitlines()
        for impl, us in times.items()
    ]
    refused = publish([row for row in rows if row["case"] != "dense 1x2112x7168"])
    assert refused.returncode == 1
    assert "dense 1x2112x7168" in refused.stderr
    assert not (tmp_path / "docs/peers.svg").exists()

    assert publish(rows).returncode == 0
    assert (tmp_path / "README.md").read_text().count("| 1.25 | 1.25 to 1.25 |") == 7
    page = (tmp_path / "docs/performance.md").read_text()
    assert page.count("| 8.0 | 5 | 0.50 | DeepGEMM | 10.0 | 1.25 | 9.0 |") == 52
    assert "## MX GEMM" in page
    assert "qwen3-30b int4 T=8192" in (tmp_path / "docs/formats.svg").read_text()
    assert "dsv3 fp8 T=8192" in (tmp_path / "docs/peers.svg").read_text()
