"""One of the two ranks of test_distributed.py: `training_ranks.py FOLDER RANK 2 DEVICE`."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd import grad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moekit
import moekit.transformers
from moekit import _training_weights
from moekit.distributed import ExpertParallel
from moekit.nn import MoeLayer
from moekit.training import TrainableExperts

EXPERTS, TOP_K, HIDDEN, WIDTH = 6, 2, 64, 32


def floats(*count):
    shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    return [torch.randn(*count, *shape) / 8 for shape in shapes]


def batch(tokens):
    ids = torch.rand(tokens, EXPERTS + 1).topk(TOP_K).indices
    x, weights = torch.randn(tokens, HIDDEN), torch.rand(tokens, TOP_K)
    return x.requires_grad_(), ids, weights.requires_grad_()


def assert_close(got, expected):
    """The ranks round a few sums to BF16 at other places."""
    assert got.shape == expected.shape
    assert (got - expected).norm() <= 2**-7 * expected.norm()


def check_frozen_experts_in_parallel(rank, device):
    def experts(gate_up, down):
        return moekit.quantize_experts(*gate_up.chunk(2, -2), down)

    routed, router = floats(EXPERTS), moekit.Router(torch.randn(EXPERTS, HIDDEN) / 8, TOP_K)
    settings = {"shared": experts(*floats()), "shared_gate": torch.randn(1, HIDDEN) / 8}
    whole, held = MoeLayer(experts(*routed), router, **settings), [[5, 0, 3, 2], [1, 4]][rank]
    shard = MoeLayer(experts(*(it[held] for it in routed)), router, held_experts=held, **settings)
    for layer in (whole, shard):
        layer.router_weight = torch.nn.Parameter(layer.router_weight)
        layer.shared_gate = torch.nn.Parameter(layer.shared_gate)
    parallel = ExpertParallel(shard)
    torch.manual_seed(rank)
    for tokens in (9 + rank, 5 * rank):
        x, given = torch.randn(tokens, HIDDEN, requires_grad=True), torch.randn(tokens, HIDDEN)
        ours = grad(parallel(x), [x, shard.router_weight, shard.shared_gate], given)
        exact = grad(whole(x), [x, whole.router_weight, whole.shared_gate], given)
        for got, expected in zip(ours, exact, strict=True):
            assert_close(got, expected)


def check_trainable_experts_in_parallel(rank, device):
    whole, held = TrainableExperts(*floats(EXPERTS)), range(*[(0, 2), (2, EXPERTS)][rank])
    parts = [it.detach()[held.start : held.stop].clone() for it in whole.parameters()]
    parallel = ExpertParallel(TrainableExperts(*parts, first_expert=held.start, total_experts=6))
    for counts in ((150, 20), (0, 7)):
        both, given = batch(sum(counts)), torch.randn(sum(counts), HIDDEN)
        x, ids, weights, own = (it.detach().split(counts)[rank] for it in (*both, given))
        inputs = x.requires_grad_(), weights.requires_grad_(), *parallel.parameters()
        ours = grad(parallel(x, ids, weights), inputs, own)
        expected = grad(whole(*both), [*both[::2], *whole.parameters()], given)
        for got, exact in zip(ours[:2], expected[:2], strict=True):
            assert_close(got, exact.split(counts)[rank])
        # An expert gets the same rows in the same order as on one device.
        for got, exact in zip(ours[2:], expected[2:], strict=True):
            assert torch.equal(got, exact[held.start : held.stop])
        # The first layer of a model has inputs that need no gradient.
        alone = grad(parallel(x.detach(), ids, weights.detach()), [*parallel.parameters()], own)
        assert all(map(torch.equal, alone, ours[2:]))


def check_ranks_that_disagree_raise_and_do_not_hang(rank, device):
    shard = TrainableExperts(*floats(3), first_expert=3 * rank, total_experts=EXPERTS)
    parallel, (x, ids, weights) = ExpertParallel(shard), batch(4)
    out = parallel(x.detach().requires_grad_(rank == 0), ids, weights.detach())
    with pytest.raises(RuntimeError, match="the same tensors"):
        out.sum().backward()
    with pytest.raises(ValueError, match="`capacity` must be None"):
        ExpertParallel(shard, capacity=4, top_k=TOP_K)


def check_fsdp2(rank, device):
    # A backward pass that raised holds its weights until the garbage collector happens to run.
    _training_weights._KEPT.clear()
    mesh = init_device_mesh(device, (2,))
    for dtype in (None, torch.bfloat16):
        whole = TrainableExperts(*floats(EXPERTS))
        sharded, policy = copy.deepcopy(whole), MixedPrecisionPolicy(dtype, torch.float32)
        fully_shard(sharded, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        optimizers = [torch.optim.SGD(it.parameters(), lr=0.05) for it in (whole, sharded)]
        for _ in range(3):
            batches = [[it.to(dtype) if it.requires_grad else it for it in batch(9)] for _ in "01"]
            sharded(*batches[rank]).square().sum().backward()
            assert not _training_weights._KEPT
            gathered = copy.deepcopy(whole).to(dtype)
            each = [grad(gathered(*it).square().sum(), gathered.parameters()) for it in batches]
            for parameter, first, second in zip(whole.parameters(), *each, strict=True):
                parameter.grad = (first.float() + second.float()) / 2
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            for got, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(got.full_tensor(), expected)


def check_fsdp2_on_a_transformers_model(rank, device):
    from tiny_models import VOCABULARY, tiny_model

    whole, tokens = tiny_model("mixtral").train(), torch.randint(VOCABULARY, (2, 1, 12))
    whole.set_experts_implementation("moekit")
    sharded, mesh = copy.deepcopy(whole), init_device_mesh(device, (2,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    sharded(tokens[rank], labels=tokens[rank]).loss.backward()
    for each in tokens:
        (whole(each, labels=each).loss / 2).backward()
    for got, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), expected.grad)


CHECKS = [name for name in globals() if name.startswith("check_")]


def main(folder, rank, device):
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_default_device(device)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / f"rendezvous-training-{device}").as_uri(),
        rank=rank,
        world_size=2,
        timeout=timedelta(seconds=120),
    )
    for name in CHECKS:
        torch.manual_seed(0)
        globals()[name](rank, device)
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[4])
