# shellcheck shell=bash
# vLLM's own engine loads the installed plug-in and generates text on the CPU. It downloads Granite.
test_engine vllm transformers==5.25.1 vllm==0.35.0 compressed-tensors==0.20.1 xgrammar==0.2.9
