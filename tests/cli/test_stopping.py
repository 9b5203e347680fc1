"""A command that is stopped by a signal, or by a cap on its memory, leaves nothing behind."""

import os
import re
import resource
import signal
import subprocess
import time

import families
import pytest


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Large enough that a test can catch a command in the middle of it."""
    tiny = families.granite(hidden=2048, width=1024, experts=4)
    return tiny.save(tmp_path_factory.mktemp("large") / "model")


def quantize(model, output):
    place = "--model", model, "--layer", families.LAYER, "--output", output
    return "quantize", *place, "--weights", "mxfp4", "--device", "cpu"


def signalled(moekit, command, number, handler=signal.SIG_DFL):
    """Sends the signal once the command has an unfinished file, and returns the exit status."""
    with subprocess.Popen(
        [moekit.program, *map(str, command)],
        env=os.environ | {"TMPDIR": str(moekit.outputs)},
        preexec_fn=lambda: signal.signal(number, handler),  # noqa: PLW1509
    ) as process:
        while not list(moekit.outputs.glob(".partial-*/model.safetensors")):
            assert process.poll() is None, "it ended before it could be stopped"
            time.sleep(0.001)
        process.send_signal(number)
        return process.wait(timeout=300)


@pytest.mark.parametrize("output", [".", "saved"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stopped_quantize_can_be_run_again(moekit, model, number, output):
    command = quantize(model, moekit.outputs / output)
    assert signalled(moekit, command, number) == -number
    assert not list(moekit.outputs.iterdir())
    moekit.succeeds(*command)


def test_stopped_moe_removes_the_built_in_layer(moekit):
    assert signalled(moekit, ["moe"], signal.SIGINT) == -signal.SIGINT
    assert not list(moekit.outputs.iterdir())


def test_an_ignored_signal_stays_ignored(moekit, model):
    assert signalled(moekit, quantize(model, moekit.outputs), signal.SIGHUP, signal.SIG_IGN) == 0
    assert (moekit.outputs / "config.json").exists()


def capped(moekit, command, megabytes):
    # This cap leaves the program's own code out, whose size depends on its features.
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2)

    settings = {"TMPDIR": str(moekit.outputs), "RAYON_NUM_THREADS": "2", "MOEKIT_DEVICE": "cpu"}
    return moekit.call(*command, preexec_fn=cap, env=os.environ | settings)


@pytest.mark.parametrize(
    ("command", "megabytes", "saying"),
    [
        (["moe"], 40, "bytes for the built-in layer"),
        (["moe", "--tokens", 10**6], 400, "2048000000 bytes for 1000000 tokens"),
        (["moe", "--tokens", 10**4], 400, "bytes for the workspace and the output of 10000 tokens"),
        (["bench", "fp8", "-s", "2048,8192,8192"], 40, "bytes for shape 2048,8192,8192"),
        (["bench", "mx", "-s", "2048,8192,8192"], 40, "bytes for shape 2048,8192,8192"),
        (["check", "layer::softmax"], 4, "cannot start"),
    ],
)
def test_what_did_not_fit_is_named(moekit, command, megabytes, saying):
    result = capped(moekit, command, megabytes)
    assert result.returncode == 1, result.stderr
    assert saying in result.stderr
    assert not list(moekit.outputs.iterdir())


def test_every_cap_gives_an_error_or_the_result(moekit, model):
    run = "moe", "--model", model, "--layer", families.LAYER, "--tokens", 2
    for command in (run, quantize(model, moekit.outputs / "saved")):
        failures = 0
        for megabytes in range(3, 200):
            result = capped(moekit, command, megabytes)
            if result.returncode == 0:
                break
            assert result.returncode == 1, f"{megabytes} MB: {result.stderr}"
            assert re.match("error: .*(memory|cannot start)", result.stderr), result.stderr
            assert not list(moekit.outputs.iterdir())
            failures += 1
        assert result.returncode == 0
        assert failures > 0


def test_check_can_still_see_an_allocation_fail(moekit):
    assert "1 passed" in moekit.succeeds("check", "--device", "cpu", "runtime::out_of_memory")
