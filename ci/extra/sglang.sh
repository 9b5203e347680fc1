# shellcheck shell=bash
# SGLang loads the installed plug-in, and its own FP8 method runs a layer through it on the CPU.
test_engine sglang transformers==5.19.0 sglang==1.0.1 compressed-tensors==0.18.0 gguf==0.19.0 \
    meteorjson==3.13.0 torchvision==0.26.0 xgrammar==0.2.9 xxhash==4.1.0 zstandard==0.26.0
