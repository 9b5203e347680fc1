# shellcheck shell=bash
# The conformance harness on the real ROCm backend, with the wave model in place of a GPU.
need_hip_runtime
# This also builds the stand-in HIP library, and one for each mutant.
MOEKIT_REQUIRE_HIP_RUNTIME=1 cargo_with "$FULL_FEATURES" test --test rocm

export MOEKIT_HIP_LIBRARY=$TARGET/tmp/wave_model/libhip_stand_in.so MOEKIT_REQUIRE=rocm
conformance() { cargo_with "$FULL_FEATURES" test --test conformance -- --quiet --test-threads 1 "$@"; }
cargo_with "$FULL_FEATURES" test --test conformance --no-run
# The step `wave-model-all` runs these too.
slow=(--skip bad_tokens --skip property::layer::mxfp8)
[[ -z ${WAVE_MODEL_ALL:-} ]] || slow=()
small() { MOEKIT_CASES=small conformance --skip cpu:: --skip cuda: "${slow[@]}" "$@"; }
# The model runs one kernel at a time, so the three parts are processes and not threads.
small gemm &
gemms=$!
small ::mxfp --skip gemm &
mx_layers=$!
small --skip gemm --skip ::mxfp || { wait; exit 1; }
wait $gemms || { wait; exit 1; }
wait $mx_layers
# These are model-sized only in memory that they never touch.
conformance rocm:0::mx_gemm::far_offsets

# The commands for a first run on hardware: they pass, and they fail when the kernel is wrong.
need_program
moekit() { "$TARGET/debug/moekit" "$@" --device rocm; }
moekit check mx_gemm::a8w4::decode
moekit bench mx --mode func --shape 35,272,384 --apre 0 1
MOEKIT_HIP_LIBRARY=$TARGET/tmp/mutant_wrong_fp8_interleave/libhip_stand_in.so
report=$(moekit check mx_gemm::a8w4::one_row) && fail "check passed a wrong kernel"
grep -F "out[0, " <<<"$report" || fail "check did not show the wrong value: $report"
