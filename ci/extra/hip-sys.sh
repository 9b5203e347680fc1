# shellcheck shell=bash
# Streams and memory from hip-runtime-sys. Compiling it checks the function table against that crate.
# Its one case is small, so only the dependencies, which are built already, are optimized.
cargo_with hip-sys test --config profile.dev.package.moekit.opt-level=0 --test rocm linking
