"""Maturin's build backend, with every GPU backend switched on whose compiler is present.

MOEKIT_BACKENDS=cuda,rocm names the backends instead, and then a missing compiler is an error.
MOEKIT_BACKENDS=cpu builds neither.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

Settings = Mapping[str, Any] | None


def _any_release(programs: Iterable[str], pattern: str, oldest: tuple[int, int]) -> bool:
    for program in programs:
        try:
            run = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        found = re.search(pattern + r" (\d+)\.(\d+)", run.stdout)
        if found and (int(found[1]), int(found[2])) >= oldest:
            return True
    return False


def _has_nvcc() -> bool:
    """Looks where build/cuda.rs does. That reports a chosen compiler that does not work."""
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    programs = ["nvcc", *(f"{root}/bin/nvcc" for root in toolkits if root)]
    return bool(os.environ.get("MOEKIT_NVCC")) or _any_release(programs, "release", (12, 9))


def _has_clang() -> bool:
    """Likewise for build/hip.rs. A clang without its linker cannot make code objects."""
    toolkits = (os.environ.get("ROCM_PATH"), "/opt/rocm")
    programs = [f"{root}/llvm/bin/clang" for root in toolkits if root]
    suffixes = (suffix for suffix in ("-23", "-22", "") if shutil.which(f"ld.lld{suffix}"))
    programs += [f"clang{suffix}" for suffix in suffixes]
    chosen = bool(os.environ.get("MOEKIT_HIP_CLANG"))
    return chosen or _any_release(programs, "clang version", (22, 0))


_COMPILERS: dict[str, Callable[[], bool]] = {"cuda": _has_nvcc, "rocm": _has_clang}


def _gpu_backends() -> list[str]:
    named = [name for name in re.split(r"[,\s]+", os.environ.get("MOEKIT_BACKENDS", "")) if name]
    if not named:
        return [backend for backend, present in _COMPILERS.items() if present()]
    if not set(named) <= {"cpu", *_COMPILERS}:
        raise ValueError(f"MOEKIT_BACKENDS must list some of {['cpu', *_COMPILERS]}: got {named}")
    return [name for name in named if name != "cpu"]


def _with_features(settings: Settings) -> Settings:
    backends = _gpu_backends()
    print("moekit: building the backends", ", ".join([*backends, "cpu"]), file=sys.stderr)
    # cudarc would bind the API of the nvcc on the path, whichever one compiles the kernels.
    other_nvcc = os.environ.get("MOEKIT_NVCC") or not _any_release(["nvcc"], "release", (12, 9))
    if other_nvcc and shutil.which("nvcc"):
        os.environ.setdefault("CUDARC_CUDA_VERSION", "12080")
    arguments = maturin.get_maturin_pep517_args(settings)
    arguments += [f"--features={backend}" for backend in backends]
    return {**(settings or {}), "maturin.build-args": shlex.join(arguments)}


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return maturin.build_wheel(wheel_directory, _with_features(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _with_features(config_settings)
    return maturin.build_editable(wheel_directory, settings, metadata_directory)
