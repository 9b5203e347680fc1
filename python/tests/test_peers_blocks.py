"""The whole blocks, the sweep and the partial publishing of benches/peers, on the CPU."""

import importlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

BENCHMARK = Path(__file__).parents[2] / "benches" / "peers"
CPU = torch.device("cpu")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    return importlib.import_module


def tiny(load, name):
    return next(case for case in load("cases").CASES if case.name == name).shrunk()


def test_blocks_are_checked_and_set_against_the_limit(tmp_path):
    path = tmp_path / "rows.json"
    run = python(BENCHMARK, "block.*T=(1|64)$", "--smoke", "--alternatives", "--json", path)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = {(row["case"], row["impl"]): row for row in json.loads(path.read_text())}
    assert len({case for case, impl in rows if impl == "moekit router"}) == 6
    assert "whole block against the hardware's limit" in run.stdout
    # Eight routed experts and the shared one, the router, and one token in and out.
    moved = 9 * 3 * 256 * 128 + 2 * 16 * 256 + 4 * 256
    assert rows["block tiny-dsv3-tp8 fp8 T=1", "moekit"]["bytes"] == moved
    assert rows["block tiny-dsv3-tp8 fp8 T=1", "limit"]["us"] == round(moved / 3.09e6, 2)


def test_the_limit_is_that_of_the_card(load):
    problem = load("problems").make_problem(tiny(load, "block qwen3-30b fp8 T=1"), CPU)
    assert problem.limit_us("NVIDIA H100 80GB HBM3") == problem.bytes / 3.09e6
    assert problem.limit_us("NVIDIA H200") == problem.bytes / 4.48e6


@pytest.mark.parametrize("fault", ["no shared expert", "no scale", "another router"])
def test_a_wrong_block_fails_its_check(load, fault):
    case = tiny(load, "block dsv3-tp8 fp8 T=16")
    block = load("problems").make_problem(case, CPU).sets[0]
    unscaled = block.model._replace(routing=block.model.routing._replace(scale=1.0))
    changes = {
        "no shared expert": {"shared": None},
        "no scale": {"model": unscaled},
        "another router": {"router": block.router.roll(1, 0)},
    }
    build = load("libraries").LIBRARIES["moekit"](case)["moekit"]
    (right,), (wrong,) = build(block), build(replace(block, **changes[fault]))
    wrong.expected = right.expected
    assert right.error(right) < right.tolerance < wrong.error(wrong)


def test_engines_get_one_shared_expert_as_the_last_of_all(load):
    case = tiny(load, "block dsv3-tp8 fp8 T=4")
    first, second = load("problems").make_problem(case, CPU).sets[:2]
    load("engines").with_shared_expert_last(first)
    experts, common = load("engines").with_shared_expert_last(second)
    assert torch.equal(experts.down_scales[16], first.shared.down.b.scales[0])
    build = load("libraries").LIBRARIES["moekit"](case)["moekit"]
    (call,) = build(replace(second, shared=first.shared))
    call.expected = lambda: common.expected
    assert call.error(call) < call.tolerance


def test_a_sweep_depends_only_on_its_seed():
    def names(count, seed):
        return python(BENCHMARK, "--sweep", count, "--seed", seed, "--list").stdout.splitlines()

    many = names("2000", "1")
    assert len(set(many)) == 2000
    assert names("5", "1") == many[:5] != names("5", "2")


def test_the_planner_is_judged_by_the_best_kernel_with_a_right_output(load):
    results, report = load("results"), load("results").Report()
    for case, ours in zip(load("cases").CASES, (10.4, 12.5), strict=False):
        times = [("moekit", ours), ("moekit:a", ours), ("moekit:b", 10)]
        found = [results.Result(case.name, impl, us) for impl, us in times]
        found[0].kernel = "a"
        report.add(case, [*found, results.Result(case.name, "moekit:c", 1, problem="wrong")])
    verdict = "in 1 of 2 cases (50%); the worst is 0.80, in block qwen3-30b fp8 T=4"
    assert verdict in load("summary").summarize(report)


def test_publishing_leaves_the_tables_that_a_run_lacks(tmp_path):
    def publish(pattern, times, skip=0):
        cases = python(BENCHMARK, pattern, "--list").stdout.splitlines()[skip:]
        rows = [
            {"case": case, "impl": impl, "us": us, "tflops": 5, "tbs": 0.5}
            for case in cases
            for impl, us in times.items()
        ]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return python(BENCHMARK / "publish.py", tmp_path / "rows.json", "--root", tmp_path)

    def pages():
        return [(tmp_path / name).read_text() for name in names]

    names = "README.md", "docs/performance.md"
    (tmp_path / "docs").mkdir()
    for name in names:
        shutil.copy(BENCHMARK.parents[1] / name, tmp_path / name)
    before = pages()
    assert "block qwen3-30b fp8 T=1" in publish("block", {"moekit": 8, "limit": 6}, skip=1).stderr
    assert "no table" in publish("dense", {"moekit": 8}).stderr
    assert pages() == before

    engines = {"moekit": 8, "limit": 6, "vLLM:a": 9, "vLLM:b": 7, "SGLang:a": 12}
    assert publish("block", engines).stdout == "replaced: blocks block_engines\n"
    assert publish("block", {"moekit": 10, "limit": 6}).stdout == "replaced: blocks\n"
    readme, details = pages()
    assert "| Whole block against the hardware's limit | 0.60 | 0.60 to 0.60 |" in readme
    assert "| Whole FP8 block against the engines | 0.88 | 0.88 to 0.88 |" in readme
    assert readme.count("docs/blocks.svg") == 1
    assert details.count("| 10.0 | 5 | 0.50 | 6.0 | 0.60 |\n") == 21
    assert details.count("| 8.0 | 7.0 | 12.0 | 0.88 |\n") == 14
    for old, new, marker in zip(before, pages(), ("headline", "layer_engines"), strict=True):
        assert new.split(f"peers: {marker} ")[1] == old.split(f"peers: {marker} ")[1]
    assert "Whole block against the engines" in (tmp_path / "docs/blocks.svg").read_text()
    assert not (tmp_path / "docs/peers.svg").exists()


def test_weight_only_layers_are_checked_and_set_against_their_rivals():
    cases = "qwen3-30b (fp8_row|nvfp4|int4) T=16", "qwen3-30b bf16 T=8192"
    run = python(BENCHMARK, *cases, "--smoke", "--skip", "invariant")
    assert run.returncode == 0, run.stdout
    assert "weight-only layer against the memory's limit    3/3" in run.stdout
    assert "whole BF16 layer against PyTorch's              1/1" in run.stdout
