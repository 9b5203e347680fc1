# shellcheck shell=bash
export RUSTDOCFLAGS="--deny warnings"
cargo_with "$FULL_FEATURES" doc --no-deps

# As docs.rs does it: with the manifest's features, and with no GPU compiler. With an example
# among the targets, the dependencies are those that the step `clippy` has already checked.
features=$(sed -n '/^\[package.metadata.docs.rs\]/,$s/^features = //p' Cargo.toml | tr -d '[]" ')
DOCS_RS=1 MOEKIT_NVCC=/no/such/nvcc MOEKIT_HIP_CLANG=/no/such/clang \
    cargo doc --locked --no-deps --features "$features" --lib --example layer
