"""Why a CUDA device is passed over, shown with a stand-in driver that runs nothing."""

import json
import os
import subprocess

import pytest

DRIVER = """
#include <string.h>
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return INIT; }
int cuGetErrorString(int code, const char** text) { *text = "it will not start"; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = context; return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 1 << 30; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
    strncpy(name, device ? "Hopper" : "Ampere", size);
    return 0;
}
int cuDeviceGetAttribute(int* value, int which, int device) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75 };
    *value = which == MAJOR ? 8 + device : which == MULTIPROCESSORS ? 132 : 0;
    return 0;
}
"""


def with_driver(folder, version=13000, init=0):
    command = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", f"-DINIT={init}", "-xc", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "MOEKIT_DEVICE": ""}


def devices(moekit, environment):
    result = moekit.call("devices", "--json", env=environment)
    assert result.returncode == 0, result.stderr
    return {row["id"]: row for row in json.loads(result.stdout)}


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        ({"version": 12040}, "driver too old: it supports version CUDA 12.4"),
        ({"init": 100}, "no such device"),
        ({"init": 999}, "no driver: it will not start"),
    ],
)
def test_unusable_driver(moekit, tmp_path, driver, reason):
    environment = with_driver(tmp_path, **driver)
    row = devices(moekit, environment)["cuda:0"]
    assert reason in row["reason"]
    assert not row["default"]
    refused = moekit.call("moe", "--device", "cuda", env=environment)
    assert refused.returncode == 1
    assert reason in refused.stderr


def test_the_first_hopper_is_the_default(moekit, tmp_path):
    rows = devices(moekit, with_driver(tmp_path))
    assert "unsupported architecture: Ampere is sm_80" in rows["cuda:0"]["reason"]
    assert rows["cuda:1"]["default"]
    assert rows["cuda:1"]["compute_units"] == 132
