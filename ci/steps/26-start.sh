# shellcheck shell=bash
# ci/start chooses the compiler by the driver and the targets by the cards, and cudarc's build follows
# the first choice. Every tool that it calls is a stand-in here.
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
pinned=$work/cuda-$(sed -n 's/^nvidia-cuda-nvcc==//p' ci/nvcc.txt)/nvidia/cu13/bin/nvcc

# stand_in PATH COMMANDS
stand_in() { printf '#!/usr/bin/env bash\n%s\n' "$2" | install -D /dev/stdin "$1"; }
stand_in "$pinned" 'echo release 13.0, V13.0.88'
stand_in "$work/toolkit/bin/nvcc" 'echo release 12.9, V12.9.86'
stand_in "$work/old/nvcc" 'echo release 11.8, V11.8.89'
stand_in "$work/release/moekit" true
# shellcheck disable=SC2016  # the stand-ins expand these
{
    stand_in "$work/bin/nvidia-smi" '[[ $1 == --list-gpus ]] && exec echo GPU 0
[[ $1 == *compute_cap ]] && printf "%s\n" ${CARDS:-9.0} || printf "%s\n" "$DRIVER"{,}'
    stand_in "$work/bin/cargo" 'echo "$MOEKIT_NVCC ${CUDARC_CUDA_VERSION:-unset}${CARDS:+ $MOEKIT_CUDA_ARCHS}"'
    stand_in "$work/bin/micromamba" 'mkdir -p "$5"'
}

# expect DRIVER 'NVCC CUDARC_VERSION' [VARIABLE=VALUE...]
expect() {
    local got
    got=$(env --ignore-environment HOME="$work" PATH="$work/bin:$work/old:$PATH" MOEKIT_CACHE="$work" \
        CARGO_TARGET_DIR="$work" MOEKIT_HIP_CLANG=unused DRIVER="$1" "${@:3}" ci/start)
    [[ $got == "$2" ]] || fail "driver $1 with '${*:3}' built with '$got', not '$2'"
}

expect 580.65.06 "$pinned 12080"
expect 580.65.06 "$pinned 13000" CUDARC_CUDA_VERSION=13000
expect 580.65.06 "$pinned unset" PATH="$work/bin:$(dirname "$pinned"):$PATH"
expect 575.57.08 "$work/toolkit/bin/nvcc 12080" CUDA_HOME="$work/toolkit"
expect 570.86.15 "$pinned 12080" MOEKIT_NVCC="$pinned"
expect 580.65.06 "$pinned 12080 12.0,8.6" CARDS="8.6 7.5 12.0 8.6"
expect 580.65.06 "$pinned 12080 8.0" CARDS=7.5
expect 580.65.06 "$pinned 12080 9.0" CARDS=8.6 MOEKIT_CUDA_ARCHS=9.0
# A real toolkit of that release would be preferred to the download.
grep -qs '"12\.9\.' /usr/local/cuda{,-12.9}/version.json ||
    expect 570.86.15 "$work/conda-nvcc-12.9/bin/nvcc 12080"
