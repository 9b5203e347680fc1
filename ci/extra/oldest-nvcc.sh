# shellcheck shell=bash
# What a machine with a CUDA 12.8 driver gets: every kernel from nvcc 12.9, and cudarc's bindings of
# that driver. The host code then runs on the stand-in driver, which reports that version.
need_nvcc_12
unset MOEKIT_CUDA_ARCHS
export CARGO_TARGET_DIR=$TARGET/oldest-nvcc CUDARC_CUDA_VERSION=12080
cargo_with cuda,cli test --test cuda
export STAND_IN_VERSION=12080 LD_LIBRARY_PATH=$CARGO_TARGET_DIR/tmp/cuda_stand_in
MOEKIT_DEVICE=cuda "$CARGO_TARGET_DIR/debug/moekit" devices
