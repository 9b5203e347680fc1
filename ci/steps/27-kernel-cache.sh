# shellcheck shell=bash
# A cached cubin serves only the flags that nvcc takes from the environment too. The build script
# has no dependencies, so it is run by itself, with an nvcc that only counts its calls.
need_rust
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
rustc --edition 2024 --cfg 'feature="cuda"' -o "$work/build" build.rs
cat >"$work/nvcc" <<'SCRIPT'
#!/usr/bin/env bash
[[ $1 != --version ]] || exec echo "release 13.0, V13.0.0"
echo >>"$OUT_DIR/calls"
touch "${@: -1}"
SCRIPT
chmod +x "$work/nvcc"
unset DOCS_RS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS
export OUT_DIR=$work MOEKIT_NVCC=$work/nvcc MOEKIT_KERNEL_CACHE=$work/cache

# compiled [VARIABLE=VALUE]: builds, and prints the number of sources that were not in the cache.
compiled() {
    : >"$work/calls"
    env "$@" "$work/build" >"$work/log"
    ! grep cargo::error "$work/log" >&2 || fail "the build script failed"
    wc --lines <"$work/calls"
}

all=$(compiled)
((all > 0)) || fail "nothing was compiled into an empty cache"
for name in NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS; do
    grep -qx "cargo::rerun-if-env-changed=$name" "$work/log" || fail "cargo does not watch $name"
    for setting in "$name=-DONE" "$name=-DTWO"; do
        [[ $(compiled "$setting") == "$all" ]] || fail "$setting reused cubins built without it"
        [[ $(compiled "$setting") == 0 ]] || fail "the cubins of $setting were not reused"
    done
done
[[ $(compiled) == 0 ]] || fail "the cubins without flags were not reused"

# The script also warns if cudarc, which looks only at the path, will find an older nvcc.
mkdir "$work/old"
printf '#!/bin/sh\necho release 11.8, V11.8.89\n' | install /dev/stdin "$work/old/nvcc"
warns() { compiled PATH="$work/old:$PATH" "$1" >/dev/null && grep -q 'warning=.*CUDARC_CUDA_VERSION=' "$work/log"; }
warns CUDARC_CUDA_VERSION= || fail "an old nvcc on the path drew no warning"
! warns CUDARC_CUDA_VERSION=12080 || fail "the warning stays when its advice is taken"
