# shellcheck shell=bash
# The build must stop, name what it tried, and give a recipe for the compiler that is tested here.
need_rust
if log=$(MOEKIT_NVCC=/no/such/nvcc cargo check --locked --features cuda 2>&1); then
    fail "the feature cuda built without nvcc"
fi
for advice in /no/such/nvcc "pip install" "export MOEKIT_NVCC=" $(cat ci/nvcc.txt); do
    grep -qF -- "$advice" <<<"$log" || fail "the build error lacks '$advice': $log"
done
