# shellcheck shell=bash
# The CPU backend on NEON, under QEMU. This checks results, and says nothing about speed.
triple=aarch64-unknown-linux-gnu
need_rust
type qemu-aarch64 aarch64-linux-gnu-gcc &>/dev/null ||
    apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
if command -v micromamba >/dev/null; then
    need_conda rust-aarch64-1.94 rust=1.94.0 "rust-std-$triple=1.94.0"
    # conda's Rust would look for conda's C compiler.
    export PATH=$CONDA/bin:$PATH CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
else
    rustup target add "$triple"
fi

export CARGO_TARGET_DIR=$TARGET/aarch64 CARGO_BUILD_TARGET=$triple
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
cargo_with none test --lib backend::cpu
MOEKIT_CASES=small cargo_with none test --test conformance -- --quiet cpu::
