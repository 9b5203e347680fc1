# shellcheck shell=bash
# The tests of the default build, which has only the CPU. The step `tests` runs them with both vendors.
cargo_with none test --no-fail-fast
