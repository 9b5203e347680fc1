"""Times moekit and each installed peer on the same inputs: python benches/peers [FILTER ...]

Each output is checked first. The libraries then take turns, as CUDA graphs that rotate through more
inputs than L2 holds, and the median counts. Ratios are the fastest peer's time over moekit's. A
layer sets all of moekit's work, from hidden states and given routes, against the peers' two GEMMs.

The exit status is 1 if anything failed or gave a wrong output.
"""

import argparse
import re
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import supervisor
from cases import CASES
from results import Job, Report

# The module that each library needs, and the distributions that provide it.
NEEDS = {
    "moekit": ("moekit", ["moekit"]),
    "DeepGEMM": ("deep_gemm", ["sgl-deep-gemm", "deep_gemm"]),
    "Humming": ("humming", ["humming-kernels"]),
    "cuBLASLt": ("torch", ["nvidia-cublas"]),
    "torch": ("torch", ["torch"]),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benches/peers", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("filters", nargs="*", type=re.compile, metavar="FILTER", help="a regex for case names")
    add("--json", type=Path, metavar="FILE", help="rewritten after every case")
    add("--only", nargs="+", choices=NEEDS, metavar="LIBRARY", help=f"some of {', '.join(NEEDS)}")
    add("--alternatives", action="store_true", help="also time each moekit kernel of a case")
    add("--no-warm", action="store_true", help="the peers' kernels are compiled already")
    add("--patience", type=float, default=60, metavar="SECONDS", help="for any one step")
    add("--smoke", action="store_true", help="tiny sizes on the CPU, to test this program")
    add("--list", action="store_true", help="only print the names of the cases")
    return parser.parse_args()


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
    cases = [case for case in CASES if any(pattern.search(case.name) for pattern in patterns)]
    if not cases:
        sys.exit("no case matches; --list prints their names")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if arguments.smoke:
        cases = list(dict.fromkeys(case.shrunk() for case in cases))
    wanted = arguments.only or (["moekit", "torch"] if arguments.smoke else list(NEEDS))
    job = Job(
        cases, installed(wanted), "cpu" if arguments.smoke else "cuda", arguments.alternatives
    )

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
    print(f"\n{report.summary()}\n{time.monotonic() - start:.0f} s in all")
    return any(not str(bad.problem).startswith("unsupported") for bad in report.problems())


if __name__ == "__main__":
    sys.exit(main())
