"""Weights that differ between ranks. Each rank is a forked process, so torch is imported once."""

import multiprocessing
import os

import pytest
import torch

from tests.check.loops import checked, script

SETUP = """
import os
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", init_method="file://STORE", rank=rank, world_size=2)
wrap = nn.parallel.DistributedDataParallel
torch.manual_seed(rank + 1)
{}
opt_g, opt_d = adam(G), adam(D)
"""
LOOP = "update(d_loss(real, G(z).detach()), opt_d)\nupdate(bce(D(G(z)), 1), opt_g)\n"
SHARDED = """
from torch.distributed.fsdp import fully_shard
fully_shard(G), fully_shard(D)
update = lambda loss, optimizer: safetrain.gan_step({str(optimizer is opt_g): (loss, optimizer)})
"""
AVERAGE = "if step % 2:\n    for p in (*G.parameters(), *D.parameters()): torch.distributed.all_reduce(p.data.div_(2))"


def rank(number, folder, source, results):
    os.environ.update(RANK=str(number), GLOO_SOCKET_IFNAME="lo")
    (folder := folder / str(number)).mkdir()
    report = checked(folder, source, steps=4)
    results.put(
        [(finding.kind, finding.network) for finding in report.findings] if report.status < 2 else str(report)
    )
    torch.distributed.barrier()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("wrapping", "more", "differing"),
    [
        ("both = wrap(nn.ModuleList([G, D]))", "", ["D", "G"]),
        ("G, D = wrap(G), mlp(6, 1)", "", ["D"]),
        ("G, D = wrap(G), wrap(D)", "", []),
        ("", AVERAGE, []),
        pytest.param(SHARDED, "", [], marks=pytest.mark.sweep),
    ],
    ids=[
        "the wrapper is bypassed",
        "D is never wrapped",
        "both are wrapped",
        "averaged now and then",
        "sharded",
    ],
)
def test_ranks(wrapping, more, differing, tmp_path):
    source = script(LOOP + more, SETUP.format(wrapping).replace("STORE", str(tmp_path / "store")))
    checked(tmp_path, script(LOOP), steps=1)  # Whatever is imported on first use is imported before the fork.
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=rank, args=(number, tmp_path, source, results)) for number in range(2)]
    try:
        for process in ranks:
            process.start()
        for _ in ranks:
            assert sorted(results.get(timeout=120)) == [("ranks-differ", name) for name in differing]
    finally:
        for process in ranks:
            process.kill()
            process.join()
