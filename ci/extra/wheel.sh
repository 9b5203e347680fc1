# shellcheck shell=bash
# Builds the manylinux wheel, which stays in target/wheels. Then it installs that into a new
# environment whose path has no compiler of any kind, and runs the layer from there.
need_python numpy torch
unset MOEKIT_CUDA_ARCHS
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
rm -rf "$TARGET/wheels"
ci/wheel "$TARGET/wheels"

python -m venv "$work/user"
env --ignore-environment PATH="$work/user/bin" pip install --quiet --no-index "$TARGET"/wheels/*.whl
torch=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
env --ignore-environment PATH="$work/user/bin" PYTHONPYCACHEPREFIX="$PYTHONPYCACHEPREFIX" \
    python - "$(matrix wheel)" "$torch" <<'PYTHON'
import sys

sys.path.append(sys.argv[2])
import moekit, torch

assert moekit.__file__.startswith(sys.prefix), moekit.__file__
assert moekit.backends() == [*sys.argv[1].split(","), "cpu"], moekit.backends()
library = open(moekit._native.__file__, "rb").read()
nvidia = b".text.sm80_bf16_", b".text.sm89_fp8_", b".text.sm90_decode_input"
for kernel in *nvidia, b"amdgcn-amd-amdhsa--gfx1250":
    assert kernel in library, kernel
weight = moekit.quantize(torch.full((4, 128, 128), 1 / 128), "tile")
router = moekit.Router(torch.zeros(4, 128), top_k=2)
ones = torch.ones(3, 128, dtype=torch.bfloat16)
out = moekit.moe_layer(ones, moekit.Experts(weight, weight, weight), router)
assert torch.equal(out, torch.nn.functional.silu(ones)), out
print("the wheel has both vendors' kernels, and ran the layer")
PYTHON
