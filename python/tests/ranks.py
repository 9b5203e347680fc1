"""One rank of test_distributed.py: `ranks.py FOLDER RANK RANKS DEVICE`. It prints what passed."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from moekit.distributed import ExpertParallel
from moekit.nn import MoeLayer

FAMILIES = ["deepseek-v3", "deepseek-v4-hashed", "gpt-oss", "qwen2", "llama-4"]
LAYER, VOCABULARY = 1, 64


class Rank:
    def __init__(self, folder, rank, ranks):
        self.folder, self.rank, self.ranks = folder, rank, ranks
        self.is_last = rank == ranks - 1

    def load(self, kind, family="deepseek-v3", **options):
        return kind.from_checkpoint(self.folder / family, LAYER, **options)

    def compare(self, parallel, whole, shape, dtype=torch.bfloat16, **routes):
        x = torch.randn(*shape, whole.hidden, dtype=dtype)
        routes["input_ids"] = torch.randint(VOCABULARY, shape)
        got, expected = parallel(x, **routes), whole(x, **routes)
        assert (got.shape, got.dtype) == (x.shape, dtype)
        # Each rank's sum is rounded, and then both results are. A GPU may also pick another kernel
        # for another number of rows, and so round the experts' BF16 results differently.
        step = torch.finfo(torch.bfloat16 if x.is_cuda else dtype).eps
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
            parallel(x.requires_grad_()).sum().backward()
        self.compare(parallel, whole, (4,))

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
