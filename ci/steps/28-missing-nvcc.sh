# shellcheck shell=bash
# The build must stop, name what it tried, and give a recipe for the compiler that is tested here.
# With an example as the target, the dependencies are those that the step `clippy` has checked.
need_rust
if log=$(MOEKIT_NVCC=/no/such/nvcc cargo check --locked --example layer --features cuda 2>&1); then
    fail "the feature cuda built without nvcc"
fi
for advice in /no/such/nvcc "pip install" "export MOEKIT_NVCC=" $(cat ci/nvcc.txt); do
    grep -qF -- "$advice" <<<"$log" || fail "the build error lacks '$advice': $log"
done
