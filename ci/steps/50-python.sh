# shellcheck shell=bash
# Installs the package as a user does, but in the dev profile, and tests what was installed.
need_cargo_tool clippy clippy
need_python accelerate matplotlib maturin mypy numpy peft pytest pytest-xdist torch safetensors transformers
backends=$(matrix wheel)
cargo_with "$backends" clippy --package moekit-python --no-deps -- --deny warnings

export PYTHONPATH=$TARGET/python
rm -rf "$PYTHONPATH"
MATURIN_PEP517_ARGS="--profile dev --locked" \
    python -m pip install --quiet --no-build-isolation --no-deps --target "$PYTHONPATH" ./python
built=$(python -c 'import moekit; print(*moekit.backends(), sep=",")')
[[ $built == "$backends,cpu" ]] || fail "both compilers are present, but the wheel has only $built"

mypy --config-file python/pyproject.toml --cache-dir "$TARGET/mypy" \
    python/moekit python/build_backend.py python/examples benches/peers benches/*.py
pytest_in_pairs python
