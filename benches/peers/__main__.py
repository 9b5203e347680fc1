"""Times moekit and each installed peer on the same inputs: python benches/peers [FILTER ...]

Each output is checked first. The libraries then take turns, as CUDA graphs that rotate through more
inputs than L2 holds, and the median counts. Ratios are the fastest peer's time over moekit's.

A block is a model's router, shared expert and routed experts together. Its limit is the time that
the card needs for its bytes or its FLOPs. A layer is the routed experts alone, from hidden states
and given routes. The GEMM libraries run only a layer's two GEMMs. The engines run the whole of
an FP8 block or layer, each with several configs.

The exit status is 1 if anything failed or gave a wrong output.
"""

import argparse
import math
import re
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import supervisor
from cases import CASES, Case
from results import INVARIANT, ROUTER, Job, Report
from summary import summarize
from sweep import sweep

# The module that each library needs, and the distributions that provide it.
NEEDS = {
    "moekit": ("moekit", ["moekit"]),
    "DeepGEMM": ("deep_gemm", ["sgl-deep-gemm", "deep_gemm"]),
    "Humming": ("humming", ["humming-kernels"]),
    "vLLM": ("vllm", ["vllm"]),
    "SGLang": ("sglang", ["sglang"]),
    "Alpha-MoE": ("alpha_moe", ["alpha_moe_python"]),
    "cuBLASLt": ("torch", ["nvidia-cublas"]),
    "torch": ("torch", ["torch"]),
}


def dense(shape: str) -> Case:
    m, n, k = map(int, shape.split("x"))
    if min(m, n, k) < 1:
        raise ValueError(shape)
    return Case("dense", (m, n, k))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benches/peers", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("filters", nargs="*", type=re.compile, metavar="FILTER", help="a regex for case names")
    add("--json", type=Path, metavar="FILE", help="rewritten after every case")
    add("--only", nargs="+", choices=NEEDS, metavar="LIBRARY", help=f"some of {', '.join(NEEDS)}")
    add("--alternatives", action="store_true", help="also time each moekit kernel of a case")
    add("--skip", type=re.compile, metavar="REGEX", help="results to leave out, such as invariant")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--dense", nargs="+", type=dense, metavar="MxNxK", help="these dense GEMMs instead")
    instead("--sweep", type=int, metavar="COUNT", help="random shapes instead, with --alternatives")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="stop after this long")
    add("--no-warm", action="store_true", help="the peers' kernels are compiled already")
    add("--patience", type=float, default=60, metavar="SECONDS", help="for any one step")
    add("--smoke", action="store_true", help="tiny sizes on the CPU, to test this program")
    add("--list", action="store_true", help="only print the names of the cases")
    arguments = parser.parse_args()
    if arguments.sweep is not None:
        if arguments.sweep < 1:
            parser.error(f"--sweep must be at least 1, but got {arguments.sweep}")
        arguments.alternatives = True
        arguments.only = arguments.only or ["moekit"]
        arguments.skip = arguments.skip or re.compile(f"^({INVARIANT}|{ROUTER})$")
    return arguments


def installed(wanted: list[str]) -> list[str]:
    found = []
    for library in wanted:
        module, distributions = NEEDS[library]
        versions = [
            one.version for name in distributions for one in metadata.distributions(name=name)
        ]
        found += [library] if find_spec(module) else []
        print(library, *versions[:1] if library in found else ["is not installed"], flush=True)
    return found


def main() -> int:
    arguments = parse_arguments()
    patterns = arguments.filters or [re.compile("")]
    listed = arguments.dense or CASES
    known = islice(sweep(arguments.seed), arguments.sweep) if arguments.sweep else listed
    cases = [case for case in known if any(pattern.search(case.name) for pattern in patterns)]
    if not cases:
        sys.exit("no case matches; --list prints their names")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if arguments.smoke:
        cases = list(dict.fromkeys(case.shrunk() for case in cases))
    wanted = arguments.only or (["moekit", "torch"] if arguments.smoke else list(NEEDS))
    device = "cpu" if arguments.smoke else "cuda"
    job = Job(cases, installed(wanted), device, arguments.alternatives, arguments.skip)

    report, start = Report(), time.monotonic()
    if arguments.json:
        report.write_json(arguments.json)
    if not (arguments.smoke or arguments.no_warm):
        supervisor.warm_peers(job, 2 * arguments.patience)
        print(f"the peers compiled for {time.monotonic() - start:.0f} s", flush=True)
    for case, results in supervisor.run(job, arguments.patience):
        report.add(case, results)
        if arguments.json:
            report.write_json(arguments.json)
        if time.monotonic() - start > arguments.budget:
            print(f"the budget ran out after {len(report.cases)} of {len(cases)} cases")
            break
    print(f"\n{summarize(report)}\n{time.monotonic() - start:.0f} s in all")
    return any(not str(bad.problem).startswith("unsupported") for bad in report.problems())


if __name__ == "__main__":
    sys.exit(main())
