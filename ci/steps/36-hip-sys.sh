# shellcheck shell=bash
# Streams and memory from hip-runtime-sys. Compiling it checks the function table against that crate.
cargo_with hip-sys test --test rocm linking
