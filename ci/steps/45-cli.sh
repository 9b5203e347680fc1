# shellcheck shell=bash
# The program itself, against transformers: tiny checkpoints in every layout, and one real model.
need_python pytest pytest-xdist numpy torch safetensors transformers huggingface_hub
need_program
# This also builds the stand-in CUDA driver.
cargo_with "$FULL_FEATURES" test --test cuda violations::no_context
export MOEKIT_CUDA_STAND_IN=$TARGET/tmp/cuda_stand_in
MOEKIT_BIN=$TARGET/debug/moekit pytest_in_pairs tests/cli
