# shellcheck shell=bash
export RUSTDOCFLAGS="--deny warnings"
# With an example among the targets, the dependencies are those that the step `clippy` has checked.
targets=(--no-deps --lib --example layer)
cargo_with "$FULL_FEATURES" doc "${targets[@]}"

# As docs.rs does it: with the manifest's features, and with no GPU compiler.
features=$(sed -n '/^\[package.metadata.docs.rs\]/,$s/^features = //p' Cargo.toml | tr -d '[]" ')
DOCS_RS=1 MOEKIT_NVCC=/no/such/nvcc MOEKIT_HIP_CLANG=/no/such/clang \
    cargo doc --locked --features "$features" "${targets[@]}"
