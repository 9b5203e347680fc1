# shellcheck shell=bash
need_cargo_tool fmt rustfmt
cargo fmt --all --check
