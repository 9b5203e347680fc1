"""Why a CUDA device is passed over, shown with the stand-in driver that tests/cuda builds."""

import json
import os

import pytest

STAND_IN = os.environ.get("MOEKIT_CUDA_STAND_IN")
pytestmark = pytest.mark.skipif(not STAND_IN, reason="MOEKIT_CUDA_STAND_IN names no folder")


def with_driver(**settings):
    settings = {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
    return os.environ | settings | {"LD_LIBRARY_PATH": STAND_IN, "MOEKIT_DEVICE": ""}


def devices(moekit, environment):
    result = moekit.call("devices", "--json", env=environment)
    assert result.returncode == 0, result.stderr
    return {row["id"]: row for row in json.loads(result.stdout)}


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        ({"version": 12040}, "driver too old: it supports version CUDA 12.4"),
        ({"init": 100}, "no such device"),
        ({"init": 999}, "no driver: unknown error"),
    ],
)
def test_unusable_driver(moekit, driver, reason):
    environment = with_driver(**driver)
    row = devices(moekit, environment)["cuda:0"]
    assert reason in row["reason"]
    assert not row["default"]
    refused = moekit.call("moe", "--device", "cuda", env=environment)
    assert refused.returncode == 1
    assert reason in refused.stderr


def test_a_driver_that_needs_an_older_compiler_is_told_so(moekit):
    row = devices(moekit, with_driver(version=12080))["cuda:0"]
    assert row["usable"] or "a build with nvcc 12.9 runs on it" in row["reason"]


def test_the_first_usable_card_is_the_default(moekit):
    rows = devices(moekit, with_driver(devices="Turing,Hopper"))
    assert "Turing is sm_75, and the kernels need sm_80 or later" in rows["cuda:0"]["reason"]
    assert rows["cuda:1"]["default"]
    assert rows["cuda:1"]["compute_units"] == 132


def test_each_card_is_told_its_target_and_why(moekit):
    environment = with_driver(devices="Ampere,Hopper,Blackwell")
    ampere, hopper, blackwell = (devices(moekit, environment)[f"cuda:{i}"] for i in range(3))
    assert (ampere["architecture"], ampere["target"]) == ("sm_86", "sm80")
    assert ampere["target_reason"] == "since the card has no FP8 tensor cores"
    assert (hopper["target"], hopper["target_reason"]) == (
        "sm90",
        "since the card has WGMMA and TMA",
    )
    # Which of the two it is depends on the cards that were built for.
    reasons = {"sm89": "FP8 tensor cores, but no WGMMA", "sm80": "this build has no better one"}
    assert reasons[blackwell["target"]] in blackwell["target_reason"]
    assert "kernels for sm90, since the card has" in moekit.call("devices", env=environment).stdout


def test_a_target_can_be_forced_where_it_runs(moekit):
    def forced(target):
        return devices(
            moekit, with_driver(devices="Hopper,Ampere") | {"MOEKIT_CUDA_TARGET": target}
        )

    hopper = forced("sm80")["cuda:0"]
    assert hopper["target"] == "sm80"
    assert hopper["target_reason"].endswith("asks for it; the driver compiles it from PTX")
    assert 'MOEKIT_CUDA_TARGET is "sm90"' in forced("sm90")["cuda:1"]["reason"]
    assert 'MOEKIT_CUDA_TARGET is "ampere"' in forced("ampere")["cuda:0"]["reason"]
