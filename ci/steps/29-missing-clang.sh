# shellcheck shell=bash
# The build must stop, name what it tried, and give a recipe for the compiler that is tested here.
# With an example as the target, the dependencies are those that the step `clippy` has checked.
need_rust
if log=$(MOEKIT_HIP_CLANG=/no/such/clang cargo check --locked --example layer --features rocm 2>&1); then
    fail "the feature rocm built without clang"
fi
for advice in /no/such/clang "apt-get install clang-22 lld-22" MOEKIT_HIP_CLANG; do
    grep -qF -- "$advice" <<<"$log" || fail "the build error lacks '$advice': $log"
done
