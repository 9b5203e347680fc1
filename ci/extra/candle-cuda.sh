# shellcheck shell=bash
# candle compiles its own kernels, which is slow. What is linked needs NVIDIA's driver to start.
need_cargo_tool clippy clippy
export CARGO_PROFILE_DEV_OPT_LEVEL=0
cargo_with "$(matrix link)" clippy --all-targets -- --deny warnings
cargo_with "$(matrix link)" build --example candle --test candle
