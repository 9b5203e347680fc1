"""benches/peers on the CPU, against a stand-in for DeepGEMM that misbehaves in every way."""

import json
import os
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
    for case in ("dense 128x128x256", "wgrad 128x128x256", "k-grouped 4x128x256x256"):
        assert list(times[case]) == ["moekit"]
    assert list(times["masked 32x50x128x128"]) == ["moekit", "DeepGEMM", "DeepGEMM pdl"]
    layer = times["layer tiny-qwen3-30b fp8 T=16"]
    ours = layer.pop("moekit")
    assert len(layer) == 4
    summary = next(line for line in run.stdout.splitlines() if line.startswith("whole FP8 layer"))
    assert abs(float(summary.split()[-4]) - min(layer.values()) / ours) < 0.011
