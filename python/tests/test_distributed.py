"""Expert parallelism against one device. Every process makes the checks of one program."""

import os
import subprocess
import sys
import time

import families
import pytest
import ranks
import torch
import torch.distributed as dist
import training_ranks
from reference import assert_same_tokens, randn, random_experts

import moekit
from moekit.distributed import ExpertParallel
from moekit.nn import MoeLayer

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for family in ranks.FAMILIES:
        families.RELEASED[family]().save(folder / family, shards=2)
    return folder


@pytest.mark.parametrize(
    ("program", "count"), [(ranks, 2), (ranks, 4), (training_ranks, 2)], ids=["2", "4", "training"]
)
def test_ranks_match_one_device(folder, tmp_path, device, program, count):
    if device == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"PyTorch sees fewer than {count} GPUs")
    settings = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    settings |= {"OMP_NUM_THREADS": "1"}
    logs, processes = [tmp_path / f"{rank}.log" for rank in range(count)], []
    deadline = time.monotonic() + 300
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, program.__file__, folder, str(rank), str(count), device]
            with log.open("w") as file:
                options = {"env": os.environ | settings, "stdout": file, "stderr": file}
                processes.append(subprocess.Popen(command, **options))
        codes = [process.wait(deadline - time.monotonic()) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
        outputs = [log.read_text() for log in logs if log.exists()]
        print(*outputs, sep="\n")
    assert codes == [0] * count
    for output in outputs:
        assert [line for line in output.splitlines() if line in program.CHECKS] == program.CHECKS


def test_one_rank_with_a_capacity_replays_the_local_layer(gpu, tmp_path):
    dist.init_process_group("nccl", (tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        local = MoeLayer(random_experts(8), moekit.Router(randn(8, 256) / 16, 2))
        parallel, x = ExpertParallel(local, capacity=16), randn(16, 256)
        parallel(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = parallel(x)
        x.normal_()
        graph.replay()
        assert_same_tokens(out, local(x).float())
        assert parallel.check_capacity() == 16
        del graph
    finally:
        dist.destroy_process_group()
