"""One rank of test_distributed.py: `ranks.py FOLDER RANK RANKS DEVICE`. It prints what passed."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from moekit import ClampedSilu
from moekit.distributed import ExpertParallel
from moekit.nn import MoeLayer

FAMILIES = ["deepseek-v3", "deepseek-v4-hashed", "gpt-oss", "qwen2", "llama-4"]
LAYER, VOCABULARY = 1, 64


class NoReadsOnTheHost(TorchFunctionMode):
    """On a GPU, these would wait for the device."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        reads = "item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__"
        assert getattr(function, "__name__", "") not in reads, function
        return function(*arguments, **options or {})


class Rank:
    def __init__(self, folder, rank, ranks):
        self.folder, self.rank, self.ranks = folder, rank, ranks
        self.is_last = rank == ranks - 1

    def load(self, kind, family="deepseek-v3", **options):
        return kind.from_checkpoint(self.folder / family, LAYER, **options)

    def compare(self, parallel, whole, shape, dtype=torch.bfloat16, as_fp8=False, **routes):
        x = torch.randn(*shape, whole.hidden, dtype=dtype)
        if as_fp8:
            # Sending these changes nothing, whichever kind of scale they get.
            x = (x * 64).clamp(-448, 448).to(torch.float8_e4m3fn).to(dtype) / 64
            x[..., ::128] = 7
        routes["input_ids"] = torch.randint(VOCABULARY, shape)
        got, expected = parallel(x, **routes), whole(x, **routes)
        assert (got.shape, got.dtype) == (x.shape, dtype)
        # Each rank's sum is rounded, and then both results are. A GPU may also pick another kernel
        # for another number of rows, and so round the experts' BF16 results differently.
        step = torch.finfo(torch.bfloat16 if x.is_cuda or as_fp8 else dtype).eps
        got, expected = got.double(), expected.double()
        assert ((got - expected).norm(dim=-1) <= 2 * step * expected.norm(dim=-1)).all()

    def check_even_shards_of_every_family(self):
        for family in FAMILIES:
            parallel, whole = self.load(ExpertParallel, family), self.load(MoeLayer, family)
            assert len(parallel.shard.experts.down[0]) == whole.total_experts // self.ranks
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                self.compare(parallel, whole, (2, 3 + 5 * self.rank), dtype)

    def check_ranks_without_tokens(self):
        parallel, whole = self.load(ExpertParallel), self.load(MoeLayer)
        for tokens in (7 * self.rank, int(self.rank == 0), 0):
            self.compare(parallel, whole, (tokens,))

    def check_uneven_and_empty_shards_in_any_order(self):
        layouts = {
            2: [[(0, 0), (0, 8)], [(1, 8), (0, 1)]],
            4: [[(5, 8), (3, 3), (0, 1), (1, 5)], [(0, 0), (8, 8), (0, 0), (0, 8)]],
        }
        for family in FAMILIES[1:]:
            whole = self.load(MoeLayer, family)
            for layout in layouts[self.ranks]:
                parallel = self.load(ExpertParallel, family, experts=range(*layout[self.rank]))
                for tokens in (11, 5 * self.rank):
                    self.compare(parallel, whole, (tokens,), torch.float32)

    def check_a_shared_expert_on_every_rank_counts_once(self):
        whole, held = (
            self.load(MoeLayer),
            range(self.rank * 2, 16 if self.is_last else self.rank * 2 + 2),
        )
        part = self.load(MoeLayer, experts=held)
        shard = MoeLayer(part.experts, part.router, shared=whole.shared, first_expert=held.start)
        self.compare(ExpertParallel(shard), whole, (9,), torch.float32)

    def check_a_shared_expert_keeps_its_own_limit(self):
        whole = self.load(MoeLayer)
        shard = self.load(MoeLayer, experts=range(self.rank, 16, self.ranks))
        whole.activation = shard.activation = ClampedSilu(0.1, shared_limit=5)
        self.compare(ExpertParallel(shard), whole, (9,), torch.float32)

    def check_given_routes(self):
        parallel, whole = self.load(ExpertParallel), self.load(MoeLayer)
        ids = torch.tensor([[0, 0, 0], [15, 14, 15], [-1, 16, 2**32], [3, -7, 12], [0, 5, 10]])
        self.compare(parallel, whole, (5,), torch.float32, ids=ids, weights=torch.randn(5, 3))
        for expert in (0, -1):
            ids = torch.full((40, 1), expert, dtype=torch.int32)
            self.compare(parallel, whole, (40,), ids=ids, weights=torch.rand(40, 1))

    def check_a_token_of_nans_spoils_no_other(self):
        parallel = self.load(ExpertParallel)
        x = torch.randn(6, parallel.shard.hidden)
        x[2] = torch.nan if self.is_last else 0
        spoiled = parallel(x).isnan().any(1).tolist()
        assert spoiled == [self.is_last and token == 2 for token in range(6)]

    def check_a_group_of_some_ranks(self):
        members = range(self.ranks // 2, self.ranks)
        group = dist.new_group(members, timeout=timedelta(seconds=120))
        if self.rank in members:
            self.compare(self.load(ExpertParallel, group=group), self.load(MoeLayer), (6,))
        else:
            with pytest.raises(ValueError, match="`group` must have this process in it"):
                self.load(ExpertParallel, group=group)

    def check_a_wrong_call_fails_everywhere_and_the_next_works(self):
        parallel, whole = self.load(ExpertParallel), self.load(MoeLayer)
        x, ids = torch.randn(3, whole.hidden), torch.zeros(3, 4, dtype=torch.int32)
        for wrong in [(x[:, :128],), (x.double(),), (x, ids[:2]), (x, ids, torch.ones(3, 2))]:
            with pytest.raises(ValueError if self.is_last else RuntimeError, match=r"must|ranks"):
                parallel(*wrong) if self.is_last else parallel(x)
        for unlike in [(x.half(),), (x, ids[:, :2], torch.ones(3, 2))]:
            with pytest.raises(ValueError, match="one type and top-k"):
                parallel(*unlike) if self.is_last else parallel(x)
        with pytest.raises(NotImplementedError, match="no backward pass"):
            self.load(ExpertParallel, capacity=3)(x.requires_grad_()).sum().backward()
        self.compare(parallel, whole, (4,))

    def check_any_set_of_experts(self):
        held = range(self.rank, 16, self.ranks)
        self.compare(self.load(ExpertParallel, experts=held), self.load(MoeLayer), (9,))

    def check_a_fixed_capacity(self):
        for family in FAMILIES:
            whole = self.load(MoeLayer, family)
            held = range(self.rank, whole.total_experts, self.ranks)
            parallel = self.load(ExpertParallel, family, experts=held, capacity=12)
            # The experts' rank would round a weighted input to BF16, and one device to FP32.
            wide = torch.bfloat16 if whole.weight_on_input else torch.float32
            for tokens, dtype in (12, wide), (3 * self.rank, torch.bfloat16):
                self.compare(parallel, whole, (tokens,), dtype, as_fp8=True)
            assert 1 <= parallel.check_capacity() <= 12

    def check_a_fixed_capacity_sends_fp8_and_never_waits(self):
        parallel = self.load(ExpertParallel, capacity=5)
        x, sent, exchange = torch.randn(4, parallel.shard.hidden), [], dist.all_to_all_single

        def watched(theirs, ours, **options):
            sent.append(ours.nbytes / (5 * self.ranks * x.shape[1]))
            return exchange(theirs, ours, **options)

        with patch.object(dist, "all_to_all_single", watched), NoReadsOnTheHost():
            got = parallel(x)
        assert 1 < sent[0] < 1.25
        assert sent[1:] == [2]
        assert torch.equal(got, parallel(x))
        if x.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = parallel(x)
            x.normal_()
            graph.replay()
            assert torch.equal(replayed, parallel(x))

    def check_overflow_is_reported(self):
        tight, roomy = (self.load(ExpertParallel, capacity=rows) for rows in (3, 7))
        x, weights = torch.randn(7, tight.shard.hidden), torch.rand(7, 4)
        # The last rank has five tokens for rank 0, and the others have three.
        ids = torch.tensor([[0, 1, 15, -1]] * 3 + [[-1] * 4] * 4)
        ids[[4, 6], 1] = 2 if self.is_last else -1
        got, expected = tight(x, ids, weights), roomy(x, ids, weights)
        lost = torch.tensor([self.is_last and token in (4, 6) for token in range(7)])
        assert got[lost].isnan().all()
        torch.testing.assert_close(got[~lost], expected[~lost], rtol=2**-6, atol=2**-6)
        # A later call that fits does not hide it.
        assert not tight(x[:1], ids[:1], weights[:1]).isnan().any()
        if self.is_last:
            with pytest.raises(RuntimeError, match=r"`capacity` is 3.*\{0: 5\}"):
                tight.check_capacity()
        assert tight.check_capacity() == (0 if self.is_last else 3)

    def check_a_wrong_call_with_a_capacity_spoils_no_other_rank(self):
        parallel, whole = self.load(ExpertParallel, capacity=4), self.load(MoeLayer)
        x, ids = torch.randn(3, whole.hidden), torch.zeros(3, 2, dtype=torch.int32)
        for wrong in [(x[:, :128],), (x, ids, torch.ones(3, 2))]:
            if self.is_last:
                with pytest.raises(ValueError, match="must"):
                    parallel(*wrong)
            else:
                self.compare(parallel, whole, (4,), as_fp8=True)
        with pytest.raises(ValueError, match="the same `capacity`"):
            self.load(ExpertParallel, capacity=4 + self.is_last)
        with pytest.raises(ValueError if self.is_last else RuntimeError, match="positive integer"):
            self.load(ExpertParallel, capacity=0 if self.is_last else 4)

    def check_wrong_shards_fail_everywhere(self):
        for held in (range(16), range(self.rank, self.rank + 1)):
            with pytest.raises(ValueError, match="hold each of the 16 experts once"):
                self.load(ExpertParallel, experts=held)
        with pytest.raises(ValueError, match="the same `total_experts`"):
            self.load(ExpertParallel, FAMILIES[self.is_last])
        with pytest.raises(ValueError if self.is_last else RuntimeError, match="absent"):
            self.load(ExpertParallel, "absent" if self.is_last else FAMILIES[0])
        with pytest.raises(TypeError if self.is_last else RuntimeError, match="a MoeLayer"):
            ExpertParallel(None if self.is_last else self.load(MoeLayer))


CHECKS = [name for name in vars(Rank) if name.startswith("check_")]


def main(folder, rank, ranks, device):
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_default_device(device)
    torch.manual_seed(rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / f"rendezvous-{device}-{ranks}").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )
    for name in CHECKS:
        getattr(Rank(folder, rank, ranks), name)()
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
