# shellcheck shell=bash
# Runs the tests on a GPU, and fails if there is none: `MOEKIT_REQUIRE=cuda ci/test hardware`.
[[ ${MOEKIT_REQUIRE:-} =~ ^(cuda|rocm)$ ]] || fail "set MOEKIT_REQUIRE to cuda or rocm"
export MOEKIT_DEVICE=$MOEKIT_REQUIRE
unset MOEKIT_CUDA_ARCHS
[[ $MOEKIT_REQUIRE != cuda ]] || need_nvcc_for_driver
pack=$TARGET/hardware
rm -rf "$pack"
ci/pack "$pack" release "$MOEKIT_REQUIRE,cli"
"$pack/moekit" devices
"$pack/conformance" --quiet "$MOEKIT_REQUIRE:"
"$pack/moekit" moe

if [[ $MOEKIT_REQUIRE == cuda ]]; then
    cargo_with "$(matrix link)" test --test candle
    cargo_with "$(matrix link)" run --example candle
fi
