# shellcheck shell=bash
# Runs the tests beside transformers on the oldest release that the package declares. The step
# `python` runs them on the newest known.
need_python accelerate numpy pytest safetensors torch
oldest=$(sed -n 's/^transformers = .*"transformers>=\([0-9.]*\),.*/\1/p' python/pyproject.toml)
[[ -n $oldest ]] || fail "python/pyproject.toml declares no oldest transformers"
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

install_cpu_wheel "$work/moekit"
python -m pip install --quiet --no-compile --target "$work/transformers" "transformers==$oldest"
export PYTHONPATH=$work/moekit:$work/transformers
found=$(python -c 'import transformers; print(transformers.__version__)')
[[ $found == "$oldest".* ]] || fail "transformers $found is not $oldest"
# The newer huggingface_hub that this one hides has a plug-in for pytest, which this one lacks.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest --quiet -p no:cacheprovider -m 'not network and not slow' \
    python/tests/test_{from_pretrained,hooks,transformers}.py
