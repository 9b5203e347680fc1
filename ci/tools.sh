# shellcheck shell=bash
# shellcheck disable=SC2034  # the steps use its variables
# Installs pinned tools into one cache folder, on first use. Sourced from the repository's root.

CACHE=${MOEKIT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/moekit}
VENV=$CACHE/venv
TARGET=${CARGO_TARGET_DIR:-$PWD/target}
export MOEKIT_KERNEL_CACHE=${MOEKIT_KERNEL_CACHE:-$CACHE/kernels}
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

fail() {
    echo "error: $*" >&2
    exit 1
}

apt_install() {
    command -v apt-get >/dev/null || fail "please install these packages, or their equivalents: $*"
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

need_rust() {
    command -v cargo >/dev/null || fail "Rust is not installed; get it from https://rustup.rs"
    command -v cc >/dev/null || apt_install build-essential
}

# need_cargo_tool SUBCOMMAND COMPONENT
need_cargo_tool() {
    need_rust
    cargo "$1" --version &>/dev/null || rustup component add "$2"
}

# Activates the Python environment, which starts out holding only pip.
need_venv() {
    if ! "$VENV/bin/python" -c 'import pip' &>/dev/null; then
        python3 -c 'import ensurepip' &>/dev/null || apt_install python3 python3-venv
        python3 -m venv --clear "$VENV"
    fi
    export VIRTUAL_ENV=$VENV PATH=$VENV/bin:$PATH
    # Without bytecode, each process that a test starts would compile PyTorch again.
    unset PYTHONDONTWRITEBYTECODE
    export PYTHONPYCACHEPREFIX=$CACHE/pycache
}

# need_python PACKAGE...: installs them at the versions in ci/python.txt.
need_python() {
    need_venv
    python -m pip install --quiet --no-compile --constraint ci/python.txt "$@"
}

# Most tests keep only one core busy, so two files run at a time.
pytest_in_pairs() { OMP_NUM_THREADS=1 pytest --quiet -p no:cacheprovider --numprocesses 2 --dist loadfile "$@"; }

# need_conda NAME PACKAGE...: installs them from conda-forge, and sets CONDA to their folder.
need_conda() {
    CONDA=$CACHE/conda-$1
    [[ ! -f $CONDA/complete ]] || return 0
    command -v micromamba >/dev/null || fail "please install micromamba, to get: ${*:2}"
    rm -rf "$CONDA"
    micromamba create --quiet --yes --prefix "$CONDA" --override-channels --channel conda-forge "${@:2}"
    touch "$CONDA/complete"
}

# A MOEKIT_NVCC that is already set wins over the pinned compiler.
need_nvcc() {
    command -v g++ >/dev/null || apt_install g++
    [[ -z ${MOEKIT_NVCC:-} ]] || return 0
    local folder
    folder=$CACHE/cuda-$(sed -n 's/^nvidia-cuda-nvcc==//p' ci/nvcc.txt)
    if [[ ! -d $folder ]]; then
        need_venv
        # Only a complete install gets the final name.
        python -m pip install --quiet --upgrade --target "$folder.partial" --requirement ci/nvcc.txt
        mv "$folder.partial" "$folder"
    fi
    export MOEKIT_NVCC=$folder/nvidia/cu13/bin/nvcc
}

# The oldest compiler that is supported. pip has no nvcc before 13, so it comes from conda-forge.
need_nvcc_12() {
    need_conda nvcc-12.9 cuda-nvcc-impl=12.9
    export MOEKIT_NVCC=$CONDA/bin/nvcc
}

# Code from nvcc 13 needs a driver of release 580 or later. Older ones get nvcc 12.9: an installed
# one if there is any. A MOEKIT_NVCC that is already set wins.
need_nvcc_for_driver() {
    local driver nvcc
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
    [[ $driver =~ ^[0-9]+$ ]] || fail "nvidia-smi does not give the driver's version"
    [[ -z ${MOEKIT_NVCC:-} ]] && ((driver < 580)) || return 0
    for nvcc in {"${CUDA_HOME:-}","${CUDA_PATH:-}",/usr/local/cuda{,-12.9}}/bin/nvcc nvcc; do
        if [[ $("$nvcc" --version 2>/dev/null) == *"release 12.9,"* ]]; then
            export MOEKIT_NVCC=$nvcc
            return
        fi
    done
    echo "driver $driver cannot run code from nvcc 13, so nvcc 12.9 is used" >&2
    need_nvcc_12
}

# What candle's CUDA backend needs to build: an installed toolkit, or else its libraries alone.
need_cuda_toolkit() {
    export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}
    if [[ -x $CUDA_HOME/bin/nvcc ]]; then
        export MOEKIT_NVCC=${MOEKIT_NVCC:-$CUDA_HOME/bin/nvcc}
    else
        need_conda cuda-13.0 cuda-version=13.0 {cuda-{cudart,driver,nvrtc},libcublas,libcurand}-dev
        CUDA_HOME=$CONDA
    fi
    need_nvcc
    # candle takes nvcc from the path, and would ask the local GPU what to compile for.
    PATH=$(dirname "$MOEKIT_NVCC"):$PATH
    export CUDA_COMPUTE_CAP=90
}

# A MOEKIT_HIP_CLANG that is already set, or ROCm's own compiler, wins over Debian's.
need_hip_clang() {
    [[ -z ${MOEKIT_HIP_CLANG:-} && ! -x ${ROCM_PATH:-/opt/rocm}/llvm/bin/clang ]] || return 0
    type clang-22 ld.lld-22 llvm-objdump-22 g++ &>/dev/null || apt_install clang-22 lld-22 llvm-22 g++
    export MOEKIT_HIP_CLANG=clang-22
}

# AMD's own runtime and headers. Debian's are too old for gfx1250, but are the real thing.
need_hip_runtime() {
    export HIP_PATH=${HIP_PATH:-${ROCM_PATH:-/opt/rocm}}
    [[ ! -f $HIP_PATH/include/hip/hip_runtime_api.h ]] || return 0
    [[ -f /usr/include/hip/hip_runtime_api.h ]] || apt_install libamdhip64-dev
    HIP_PATH=/usr
}

# cudarc's build binds the API of whichever nvcc is on the path, and fails on a release that it does
# not know. If that is not the chosen compiler, it is told to bind the oldest driver that is supported.
shield_cudarc() {
    local on_path
    on_path=$(command -v nvcc) || return 0
    [[ $on_path -ef $(command -v "$MOEKIT_NVCC") ]] || export CUDARC_CUDA_VERSION=${CUDARC_CUDA_VERSION:-12080}
}

# cargo_with FEATURES SUBCOMMAND ARGUMENT...: installs the compilers that the features need, then
# runs cargo with them. FEATURES is separated by commas, or is `none`.
cargo_with() {
    local features=${1#none} subcommand=$2
    shift 2
    need_rust
    [[ $features != *candle-cuda* ]] || need_cuda_toolkit
    [[ $features != *cuda* ]] || { need_nvcc; shield_cudarc; }
    [[ $features != *rocm* && $features != *hip-sys* ]] || need_hip_clang
    [[ $features != *hip-sys* ]] || need_hip_runtime
    echo "--> cargo $subcommand --features '$features' $*" >&2
    cargo "$subcommand" --locked --features "$features" "$@"
}

# matrix PATTERN: prints the features of the rows of ci/matrix whose mark matches.
matrix() {
    awk -v mark="^($1)\$" '$1 ~ mark { print $2 }' ci/matrix
}

# The widest row that is tested. Steps that need one build use this one, so that it is built once.
FULL_FEATURES=$(matrix test | tail -n 1)

# install_cpu_wheel FOLDER: installs the Python package there, with no GPU backend and no dependency.
install_cpu_wheel() {
    need_rust
    need_python maturin
    MOEKIT_BACKENDS=cpu MATURIN_PEP517_ARGS="--profile dev --locked" \
        python -m pip install --quiet --no-build-isolation --no-deps --target "$1" ./python
}

# test_engine NAME TRANSFORMERS PACKAGE...: runs the tests of an engine's plug-in, beside that release
# of transformers, ci/engines.txt, and the packages without their dependencies.
test_engine() {
    need_python pytest torch
    local engine file wheel=$TARGET/engines/$1
    engine=$CACHE/$1-$({ echo "$*"; cat ci/engines.txt; } | cksum | cut --delimiter ' ' --fields 1)
    if [[ ! -d $engine ]]; then
        local install=(python -m pip install --quiet --no-compile --no-warn-conflicts --target "$engine.partial")
        rm -rf "$engine.partial"
        "${install[@]}" --requirement ci/engines.txt "$2"
        "${install[@]}" --no-deps "${@:3}"
        mv "$engine.partial" "$engine"
    fi
    rm -rf "$wheel"
    install_cpu_wheel "$wheel"
    # Each file sets up the engine in its own way, so each has a process.
    for file in python/tests/engines/test_"$1"*.py; do
        PYTHONPATH=$wheel:$engine PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
            pytest --quiet --show-capture=no -p no:cacheprovider "$file"
    done
}

# Builds $TARGET/debug/moekit. With a test among its targets, this is the build that the step `tests`
# has already made; without one, dependencies have other features and are built again.
need_program() { cargo_with "$FULL_FEATURES" build --bin moekit --test checkpoint; }
