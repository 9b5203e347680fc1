"""Memory and progress on layers of gigabytes, where a second copy of any part would show."""

import contextlib
import json
import math
import os
import pty
import subprocess
import sys
import termios

import families
import pytest

HIDDEN, WIDTH = 7168, 2048
# The experts, the types of codes and scales, the codes in a byte, and the block under one scale.
LAYERS = {"fp8": (48, "F8_E4M3", "F32", 1, (128, 128)), "mxfp4": (160, "U8", "U8", 2, (1, 32))}
# A child's peak starts at its parent's, so the program is started from a small process.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture(params=LAYERS)
def model(tmp_path, request):
    """A checkpoint of zeros, in a sparse file that takes no time to write."""
    experts, code_type, scale_type, packing, block = LAYERS[request.param]
    sizes = {"num_experts": experts, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    (tmp_path / "config.json").write_text(json.dumps(families.qwen3().config | sizes))
    tensors = [("gate.weight", "F32", [experts, HIDDEN])]
    for expert in range(experts):
        for name in families.NAMED:
            rows, columns = [HIDDEN, WIDTH] if name == "down_proj" else [WIDTH, HIDDEN]
            name = f"experts.{expert}.{name}.weight"
            tensors.append((name, code_type, [rows, columns // packing]))
            tensors.append(
                (f"{name}_scale_inv", scale_type, [rows // block[0], columns // block[1]])
            )
    header, end = {}, 0
    for name, dtype, shape in tensors:
        start, end = end, end + (4 if dtype == "F32" else 1) * math.prod(shape)
        entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        header[f"model.layers.1.mlp.{name}"] = entry
    header = json.dumps(header).encode()
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return tmp_path


def test_peak_memory_and_progress_bar(moekit, model):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [moekit.program, "moe", "--model", model, "--layer", "1", "--tokens", "1"]
    process = subprocess.Popen(
        [sys.executable, "-c", PRINT_PEAK, *command],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    # Reading a terminal fails once its last writer has gone.
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    report, _ = process.communicate()
    assert process.returncode == 0, shown
    assert b"reading" in shown
    assert b" GiB" in shown
    peak, stored = int(report), (model / "model.safetensors").stat().st_size
    print(f"peak {peak} bytes for a layer of {stored}")
    assert peak < stored + 10**9
