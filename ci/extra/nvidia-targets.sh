# shellcheck shell=bash
# Builds for every NVIDIA card that a release serves, and runs each target's host code on the
# stand-in driver. ptxas warns of a kernel that spills, which none may but a few of Hopper's.
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
# Only a kernel that is really compiled can warn, so the cache starts out empty.
export MOEKIT_KERNEL_CACHE=$work/kernels NVCC_APPEND_FLAGS=-Xptxas=--warn-on-spills
MOEKIT_CUDA_ARCHS=8.0,8.9,10.0,12.0 cargo_with cuda check --lib 2>&1 | tee "$work/log"
! grep spilled "$work/log" || fail "those kernels spill registers"

unset MOEKIT_CUDA_ARCHS
cargo_with cuda test --test cuda
