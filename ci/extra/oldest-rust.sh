# shellcheck shell=bash
# The manifest's rust-version compiles the library, the program and the Python module. candle
# itself needs a newer one.
need_rust
version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
if command -v micromamba >/dev/null; then
    need_conda "rust-$version" "rust=$version"
    # conda's Rust would look for conda's C compiler.
    export PATH=$CONDA/bin:$PATH "CARGO_TARGET_$(uname -m | tr '[:lower:]' '[:upper:]')_UNKNOWN_LINUX_GNU_LINKER=cc"
else
    rustup toolchain install --profile minimal --no-self-update "$version"
    export RUSTUP_TOOLCHAIN=$version
fi
[[ $(rustc --version) == "rustc $version."* ]] || fail "this is not Rust $version: $(rustc --version)"

export CARGO_TARGET_DIR=$TARGET/oldest-rust
cargo_with none check
cargo_with "$(matrix 'lint|test' | grep -v -e none -e candle | paste -sd,)" check
cargo_with "$(matrix wheel)" check --package moekit-python
