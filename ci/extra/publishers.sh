# shellcheck shell=bash
# The loader and `moekit inspect`, on checkpoints that compressed-tensors, ModelOpt and AutoRound write.
need_python pytest numpy torch safetensors transformers accelerate compressed-tensors nvidia-modelopt requests
# Only its packers run, and the rest of what it asks for would change the versions of other tools.
need_python --no-deps auto-round py-cpuinfo
need_program
MOEKIT_BIN=$TARGET/debug/moekit pytest --quiet -p no:cacheprovider tests/cli/publishers.py
