# shellcheck shell=bash
# Installs moekit in each way that a user can, from a copy of the tree, and runs the layer with all
# sources gone. It builds in the dev profile, which is quicker and needs the same files.
need_rust
need_nvcc
need_hip_clang
need_python maturin numpy torch
backends=$(matrix wheel)
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=$TARGET/packaged

mkdir -p "$work"/sources/{repository,crate}
git ls-files -z --cached --others --exclude-standard |
    tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$work/sources/repository"
cd "$work/sources/repository" || exit
git init --quiet
git add --all
git -c user.name=ci -c user.email= -c commit.gpgsign=false commit --quiet --message "The tree"
cd "$work" || exit

# install_program NAME FEATURES ARGUMENT...
install_program() { cargo install --debug --root "$work/$1" --features "$2" "${@:3}"; }
install_program git cli --locked --git "file://$work/sources/repository" moekit

rm -f "$CARGO_TARGET_DIR"/package/*.crate
cargo package --locked --no-verify --manifest-path sources/repository/Cargo.toml --package moekit
bytes=$(wc --bytes <"$CARGO_TARGET_DIR"/package/moekit-*.crate)
echo "the crate has $bytes bytes"
((bytes < 10000000)) || fail "crates.io takes at most 10 MB"
tar --extract --touch --strip-components 1 --directory sources/crate --file "$CARGO_TARGET_DIR"/package/moekit-*.crate
# Without --locked, as `cargo install` does by default.
install_program crate cli --path sources/crate
install_program crate-gpu "$backends,cli" --path sources/crate

# The source distribution holds the same files of the crate, so the wheel is built from that.
(cd sources/repository/python && maturin sdist --out "$work/sources")
MOEKIT_BACKENDS=$backends MATURIN_PEP517_ARGS="--profile dev" \
    python -m pip wheel --no-cache-dir --no-build-isolation --no-deps --wheel-dir wheels sources/*.tar.gz
python -m pip install --quiet --no-deps --target python wheels/*.whl
for licence in LICENSE-{APACHE,MIT}; do
    cmp "sources/repository/$licence" python/moekit-*.dist-info/licenses/"$licence" || fail "the wheel lacks $licence"
done
grep --quiet '^# moekit' python/moekit-*.dist-info/METADATA || fail "the wheel lacks the README"

rm -rf sources
for name in git crate crate-gpu; do
    # It fails unless the result agrees with its reference.
    "$name/bin/moekit" moe --device cpu --tokens 8
done
devices=$(crate-gpu/bin/moekit devices)
[[ $devices != *"built without"* ]] || fail "a backend is missing: $devices"
PYTHONPATH=$work/python python - "$backends" <<'PYTHON'
import os, sys, torch, moekit

assert moekit.__file__.startswith(os.environ["PYTHONPATH"]), moekit.__file__
assert list(moekit.backends()) == [*sys.argv[1].split(","), "cpu"], moekit.backends()
weight = moekit.quantize(torch.full((4, 128, 128), 1 / 128), "tile")
router = moekit.Router(torch.zeros(4, 128), top_k=2)
ones = torch.ones(3, 128, dtype=torch.bfloat16)
out = moekit.moe_layer(ones, moekit.Experts(weight, weight, weight), router)
assert torch.equal(out, torch.nn.functional.silu(ones)), out
print("the wheel ran the layer")
PYTHON
