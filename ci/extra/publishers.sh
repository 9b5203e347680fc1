# shellcheck shell=bash
# The loader and `moekit inspect`, on checkpoints that compressed-tensors and ModelOpt write.
need_python pytest numpy torch safetensors transformers accelerate compressed-tensors nvidia-modelopt requests
need_program
MOEKIT_BIN=$TARGET/debug/moekit pytest --quiet -p no:cacheprovider tests/cli/publishers.py
