# shellcheck shell=bash
# The conformance harness on the real ROCm backend, with the wave model in place of a GPU.
need_hip_runtime
# This also builds the stand-in HIP library.
MOEKIT_REQUIRE_HIP_RUNTIME=1 cargo_with "$FULL_FEATURES" test --test rocm discovery

export MOEKIT_HIP_LIBRARY=$TARGET/tmp/wave_model/libhip_stand_in.so MOEKIT_REQUIRE=rocm
# The model runs one kernel at a time, so the two halves are processes and not threads.
conformance() { cargo_with "$FULL_FEATURES" test --test conformance -- --quiet --test-threads 1 "$@"; }
conformance --list rocm:0::runtime >/dev/null
MOEKIT_CASES=small conformance rocm:0::mx_gemm &
MOEKIT_CASES=small conformance rocm:0 --skip rocm:0::mx_gemm || { wait; exit 1; }
wait $!
# These are model-sized only in memory that they never touch.
conformance rocm:0::mx_gemm::far_offsets
