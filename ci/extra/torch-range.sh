# shellcheck shell=bash
# Runs the Python tests on the oldest PyTorch that the package declares, and on the newest known.
# Each takes some gigabytes with its CUDA libraries, so only one is installed at a time.
need_python numpy pytest safetensors
oldest=$(sed -n 's/^torch = \["torch>=\([0-9.]*\)".*/\1/p' python/pyproject.toml)
[[ -n $oldest ]] || fail "python/pyproject.toml declares no oldest PyTorch"
newest=2.16.0
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

install_cpu_wheel "$work/moekit"

for version in "$oldest" "$newest"; do
    python -m pip install --quiet --no-cache-dir --no-compile --target "$work/torch" "torch==$version"
    export PYTHONPATH=$work/moekit:$work/torch
    found=$(python -c 'import torch; print(torch.__version__)')
    [[ $found == "$version"[.+]* || $found == "$version" ]] || fail "PyTorch $found is not $version"
    # The other files test moekit beside transformers, the peers or several processes.
    pytest --quiet --show-capture=no -p no:cacheprovider \
        python/tests/test_{changes,deep_gemm,formats,fp4,gemm,gradients,interop,layer}.py \
        python/tests/test_{engine_operands,module,mx,ops,processes,state_dict,torch,training}.py
    rm -rf "$work/torch"
done
