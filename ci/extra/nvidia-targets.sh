# shellcheck shell=bash
# Builds for every NVIDIA card that a release serves, and runs each target's host code on the
# stand-in driver. ptxas warns of a kernel that spills, and none of the mma.sync GEMMs may.
need_nvcc
unset MOEKIT_CUDA_ARCHS
export CARGO_TARGET_DIR=$TARGET/nvidia-targets NVCC_APPEND_FLAGS=-Xptxas=--warn-on-spills
# Only a kernel that is really compiled can warn.
rm -rf "$CARGO_TARGET_DIR/debug/build"/moekit-*
unset MOEKIT_KERNEL_CACHE
cargo_with cuda test --test cuda
! grep --extended-regexp '^cargo::warning=sm8[09]_.*spill' "$CARGO_TARGET_DIR/debug/build"/moekit-*/output ||
    fail "those kernels spill registers"
