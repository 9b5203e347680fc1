"""How tensors cross, and what is refused."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference import ints, quantize, randn, random_experts, same_bits

import moekit


def test_devices_and_backends_agree():
    devices = moekit.devices()
    assert (devices[-1].id, devices[-1].problem) == ("cpu", None)
    assert devices[-1].compute_units >= 1
    for device in devices:
        left_out = "built without" in (device.problem or "")
        assert left_out == (device.id.split(":")[0] not in moekit.backends())


def test_works_without_torch():
    program = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import moekit, numpy
assert moekit.devices()[-1].id == "cpu"
print(moekit.write_slice(numpy.zeros(4, "int32"), numpy.ones(2, "int32"), [1]))
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert run.stdout.strip() == "[0 1 1 0]", run.stderr


def test_numpy_arrays_that_cannot_be_used():
    array = np.zeros(4, "float32")
    with pytest.raises(ValueError, match="`source` must have no negative stride"):
        moekit.write_slice(array, np.ones(4, "float32")[::-1])
    array.flags.writeable = False
    with pytest.raises(ValueError, match="`dest` must be writable"):
        moekit.write_slice(array, np.ones(4, "float32"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.complex64])
def test_negated_views_are_refused(dtype):
    ones = torch.ones(2, dtype=dtype)
    with pytest.raises(ValueError, match="`source` must hold its values in memory"):
        moekit.write_slice(ones.clone(), torch._neg_view(ones))


def test_views_whose_sign_is_only_a_flag_are_refused():
    conjugate = torch.tensor([1j, 2j]).conj()
    for source in (conjugate, conjugate.imag):
        with pytest.raises(ValueError, match="`source` must hold its values in memory"):
            moekit.write_slice(torch.zeros(2, dtype=source.dtype), source)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        return NotImplemented


@pytest.mark.parametrize("offset", [0, 4])
def test_tensors_without_memory_are_refused(device, offset):
    freed, like = torch.zeros(8), torch.zeros(4)
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, [4], [1], offset, device=device)
    sources = freed[offset:][:4], wrapper
    freed.untyped_storage().resize_(0)
    for source in sources:
        with pytest.raises(ValueError, match=r"`source` must hold its values .* without storage"):
            moekit.write_slice(like, source)


@pytest.mark.parametrize("exchange_table", [True, False])
def test_meta_and_sparse_tensors_are_refused(monkeypatch, exchange_table):
    if not exchange_table:
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    dense = torch.zeros(2, 128)
    for seen, tensor in {"meta": dense.to("meta"), "sparse_coo": dense.to_sparse()}.items():
        with pytest.raises(ValueError, match=f"`source` must be a dense tensor .*{seen}"):
            moekit.write_slice(dense, tensor)
        with pytest.raises(ValueError, match=f"`x` must be a dense tensor .*{seen}"):
            moekit.quantize(tensor)


def test_pytorch_without_the_exchange_table(device, monkeypatch):
    x, experts = randn(5, 256), random_experts(4)
    router = moekit.Router(torch.nn.Parameter(randn(4, 256)), 2)
    expected = moekit.moe_layer(x, experts, router)
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    assert same_bits(moekit.moe_layer(x, experts, router), expected)


@pytest.mark.parametrize("exchange_table", [True, False])
def test_work_goes_on_the_current_stream(gpu, monkeypatch, exchange_table):
    if not exchange_table:
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    source, dest = torch.zeros(2, 64), torch.zeros(2, 128)
    moekit.write_slice(dest, source.fill_(0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the copy would run during the sleep and see zeros.
        torch.cuda._sleep(200_000_000)
        moekit.write_slice(dest, source.fill_(1))
    torch.cuda.synchronize()
    assert dest.sum() == source.numel()


def test_tensors_of_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="`source` must be on cuda"):
        moekit.write_slice(torch.zeros(4), torch.zeros(4, device="cpu"))


def test_threads_get_the_bits_of_a_serial_run(device):
    experts, router = random_experts(4), moekit.Router(randn(4, 256), 2)
    batches = [randn(tokens, 256) for tokens in range(1, 17)]
    serial = [moekit.moe_layer(x, experts, router) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        threaded = pool.map(lambda x: moekit.moe_layer(x, experts, router), batches)
    assert all(map(same_bits, serial, threaded))


def test_outputs_that_overlap_are_refused(device):
    x = randn(4, 64)
    before = x.clone()
    with pytest.raises(ValueError, match="`out` must not overlap `gate_up`"):
        moekit.swiglu(x, out=x[:, :32])
    experts, router = random_experts(2, hidden=64), moekit.Router(randn(2, 64), 1)
    with pytest.raises(ValueError, match="`out` must not overlap `hidden_states`"):
        moekit.moe_layer(x[:3], experts, router, out=x[1:])
    a, b = quantize(randn(3, 128)), quantize(randn(64, 128), "tile")
    with pytest.raises(ValueError, match="`c` must not overlap `out`"):
        moekit.gemm(a, b, c=x[1:], out=x[:3])
    with pytest.raises(ValueError, match="own element"):
        moekit.gemm(a, b, out=x[0].expand(3, 64))
    assert same_bits(x, before)


def test_views_that_take_turns_are_accepted(device):
    cache = randn(3, 2, 8)
    moekit.write_slice(cache[:, 0], cache[:, 1])
    assert same_bits(cache[:, 0], cache[:, 1])


def test_no_shared_element_goes_unnoticed():
    def window(memory, shape):
        inner = random.randint(1, 3)
        outer = random.choice([12, 12, 24, inner * shape[1] + random.randint(0, 3)])
        return memory.as_strided(shape, (outer, inner), random.randint(0, 30))

    outcomes = set()
    for _ in range(2000):
        memory, shape = torch.arange(128), (random.randint(1, 4), random.randint(1, 4))
        dest, source = window(memory, shape), window(memory, shape)
        shared = not set(dest.flatten().tolist()).isdisjoint(source.flatten().tolist())
        try:
            moekit.write_slice(dest, source)
            outcomes.add((shared, "accepted"))
        except ValueError:
            outcomes.add((shared, "refused"))
    assert (True, "accepted") not in outcomes
    assert {(True, "refused"), (False, "accepted")} <= outcomes


def fp8(*shape, block="row"):
    return quantize(randn(*shape), block)


def layer(**routes):
    return moekit.moe_layer(randn(2, 256), random_experts(2), **routes)


REFUSALS = {
    "`a` must be a pair": lambda: moekit.gemm(randn(2, 128), fp8(16, 128)),
    "`source` must be a tensor, but got list": lambda: moekit.write_slice(randn(2), [1.0]),
    "`x` must be a torch.Tensor": lambda: moekit.quantize(None),
    "`rows` must be RowIds": lambda: moekit.grouped_gemm(fp8(2, 128), fp8(1, 16, 128), ints([0])),
    "`activation` must be Clamped": lambda: moekit.swiglu(randn(2, 8), activation="gelu"),
    "`n` must be a multiple of 16, but got 17": lambda: moekit.gemm(fp8(2, 128), fp8(17, 128)),
    r"`b.codes` must have shape \[16, 128\]": lambda: moekit.gemm(fp8(2, 128), fp8(16, 256)),
    "`a` must have 2 axes": lambda: moekit.gemm(fp8(1, 2, 128), fp8(16, 128), out=randn(2, 16)),
    "`x` must have 2 or 3 axes": lambda: moekit.quantize(randn(128)),
    "`block` must be one of": lambda: moekit.quantize(randn(2, 128), "rows"),
    "`x` must have a type": lambda: moekit.quantize(torch.zeros(2, 8, dtype=torch.bool)),
    "even number of columns": lambda: moekit.swiglu(randn(2, 7)),
    "`block_m` must be at least 1": lambda: moekit.permute(randn(1, 8), ints([[0]]), 1, block_m=0),
    "lie within 0..4 on axis 0": lambda: moekit.write_slice(randn(4), randn(2), [3]),
    "`starts` must be 1 indices": lambda: moekit.write_slice(randn(4), randn(2), [-1]),
    "type of `dest`, Bf16, but got F16": lambda: moekit.write_slice(randn(2), randn(2).half()),
    "at most 8 axes": lambda: moekit.write_slice(randn(*[1] * 9), randn(*[1] * 9)),
    "`router` must be given": lambda: layer(ids=ints([[0], [1]])),
    "`top_k` must be at most": lambda: layer(router=moekit.Router(randn(2, 256), 3)),
    "`router.scoring` must be": lambda: layer(router=moekit.Router(randn(2, 256), 1, "max")),
    "moe_layer: `router` must be a moekit.Router": lambda: layer(router=randn(2, 256)),
    "router: `router` must be a moekit.Router": lambda: moekit.route(randn(1, 8), randn(2, 8)),
    "`experts` must be a moekit.Experts": lambda: moekit.moe_layer(randn(1, 8), None),
    "`biases` must be a tuple of 2": lambda: moekit.swiglu(randn(2, 8), biases=randn(2, 1, 4)),
    "`c` must be a tensor": lambda: moekit.gemm(fp8(2, 128), fp8(16, 128), c=1.0),
    "`tokens` must be at least 0": lambda: moekit.permute_capacity(-1, 2, 4),
    "share no scale block": lambda: moekit.Experts.from_fused(fp8(384, 16, block="tile"), None),
    "`n` is the number of rows of `b`": lambda: moekit.gemm(fp8(2, 128), fp8(17, 128)),
    "`input` is the type of `x`": lambda: moekit.quantize(randn(2, 128).double()),
    "`dtype` is the type of `gate_up`": lambda: moekit.swiglu(ints([[1, 2]])),
    "starts at `first_expert`": lambda: layer(
        router=moekit.Router(randn(2, 256), 1), first_expert=1
    ),
    "is `router.groups`": lambda: layer(router=moekit.Router(randn(2, 256), 1, groups=3)),
    "`units` must be at least 1": lambda: moekit.set_max_compute_units(0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_wrong_arguments_name_the_operand_and_the_rule(device, message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()
