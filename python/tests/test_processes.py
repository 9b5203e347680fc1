"""Signals and forks, round work on the CPU."""

import multiprocessing
import signal
import sys

import pytest
import torch
from reference import poisoned, quantize, randn, random_experts, same_bits

import moekit


def test_a_signal_stops_a_long_call_with_the_exception_of_its_handler():
    """Ctrl-C's handler raises KeyboardInterrupt. This GEMM has 2 TFLOP, so it takes seconds."""
    m, k = 8192, 16384
    codes = torch.ones(1, k).to(torch.float8_e4m3fn).repeat(m, 1)
    a, out = (codes, torch.ones(m, k // 128)), poisoned(m, m)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            moekit.gemm(a, a, out=out)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert out.isnan().any(), "the call ran to its end"
    small = quantize(torch.ones(16, 128))
    assert (moekit.gemm(small, small) == 128).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run_what_its_parent_has():
    x, weights = randn(40, 256), (random_experts(4), moekit.Router(randn(4, 256), 2))
    expected = moekit.moe_layer(x, *weights)

    def run():
        # As a DataLoader's worker does, since PyTorch's own threads do not survive a fork.
        torch.set_num_threads(1)
        sys.exit(not same_bits(moekit.moe_layer(x, *weights), expected))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hangs" if status is None else "the child has other bits"
