"""Run by test_ranks.py. Lightning's own launchers start the ranks, and each saves what every scenario gave."""

import contextlib
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from lightning_fabric import Fabric
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard

import safetrain
from benchmarks.allocations import Allocations
from safetrain.lightning import GANStep, OOMGuard, guards
from tests.lightning.loops import with_accelerate, with_fabric
from tests.lightning.support import (
    GAN,
    SPLIT,
    ClassicGAN,
    ManualGAN,
    Regressor,
    Rows,
    Tight,
    batches,
    loader,
    scaled,
    trainer,
    weights,
)

FOLDER = Path(sys.argv[2])
PATIENCE = timedelta(seconds=120)


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def own(data):
    return [[tensor.chunk(2)[rank()] for tensor in batch] for batch in data]


def tight(where="forward", start=0, room=1, on=1):
    return Tight(room if rank() == on else None, where, start)


def fit(module, *callbacks, data=None, ddp=None, ckpt_path=None, **options):
    rows = Rows()
    options.setdefault("strategy", DDPStrategy(timeout=PATIENCE, **(ddp or {})))
    run = trainer(*callbacks, devices=2, logger=rows, **options)
    run.fit(module, loader(own(data or batches())), ckpt_path=ckpt_path)
    if not ckpt_path and options.get("default_root_dir"):
        run.save_checkpoint(FOLDER / "open.ckpt")
    whole = [p.full_tensor() if hasattr(p, "device_mesh") else p for p in module.parameters()]
    return {
        "weights": torch.cat([p.detach().flatten() for p in whole]),
        "buffers": list(module.buffers()),
        "steps": run.global_step,
        "losses": rows.values("loss_step"),
        "failures": sum(layer.failures for layer in module.modules() if isinstance(layer, Tight)),
    }


def step(**options):
    return GANStep(G=0, D=1, **options)


def split():
    return OOMGuard(**SPLIT)


def with_nan():
    data = batches()
    data[1][1][-1, 0] = torch.nan  # in the second rank's half
    return fit(GAN(), step(), *guards(), data=data)


def with_norm(*callbacks):
    module = GAN()
    module.G.insert(1, nn.BatchNorm1d(8))
    return fit(module, step(), *callbacks)


class Sharded(GAN):
    def configure_model(self):
        for network in (self.G, self.D):
            fully_shard(network, mesh=self.device_mesh["data_parallel"])


class ShardedRegressor(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def resumed(kind, strategy):
    fit(kind(), step(accumulate=3), default_root_dir=FOLDER, **strategy())
    return fit(kind(), step(accumulate=3), max_epochs=3, ckpt_path=FOLDER / "open.ckpt", **strategy())


def sharding():
    options = {"data_parallel_size": 2, "tensor_parallel_size": 1, "save_distributed_checkpoint": False}
    return {"strategy": ModelParallelStrategy(timeout=PATIENCE, **options)}


class Gathering(GAN):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[1].mean())
        return super().training_step(batch, batch_idx)


def with_comm_hook():
    strategy = DDPStrategy(timeout=PATIENCE)
    module = Regressor()
    module.on_fit_start = lambda: strategy.model.register_comm_hook(None, allreduce_hook)
    return fit(module, split(), strategy=strategy)


def in_place():
    """Under FSDP2 the step can't run twice. One rank has every 25th allocation of its batches refused."""

    class Refusing(ShardedRegressor):
        def on_train_batch_start(self, *_):
            self.memory = [Allocations(fail_at=range(10, 10**4, 25) if rank() else ())]
            self.memory[0].__enter__()

        def on_train_batch_end(self, *_):
            self.memory[0].__exit__(None, None, None)
            failures.append(self.memory[0].failures)

    failures = []
    result = fit(Refusing(), OOMGuard(), accumulate_grad_batches=2, **sharding())
    return {**result, "failures": sum(failures)}


def fabric(*args):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return {"weights": with_fabric(fabric, own(batches()), *args)}


def accelerate(*args):
    from accelerate import Accelerator

    os.environ["RANK"] = str(rank())
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    return {"weights": with_accelerate(accelerator, own(batches()), *args)}


SCENARIOS = {
    "plain": lambda: fit(GAN(), step()),
    "options": lambda: fit(GAN(alternate=True, g_every=2), step(accumulate=2, clip_norm=0.05), *guards()),
    "find_unused": lambda: fit(GAN(), step(), ddp={"find_unused_parameters": True}),
    "manual": lambda: fit(ManualGAN(alternate=True)),
    "scaler": lambda: fit(GAN(tight("backward", 1), alternate=True), step(), split(), plugins=scaled()),
    "first_forward": lambda: fit(GAN(tight()), step(), split()),
    "later_backward": lambda: fit(GAN(tight("backward", 2, on=0), alternate=True), split(), step()),
    "manual_backward": lambda: fit(ManualGAN(tight("backward"), alternate=True), split()),
    "nan": with_nan,
    "norm": with_norm,
    "norm_guarded": lambda: with_norm(split()),
    "resumed": lambda: resumed(GAN, dict),
    "automatic_forward": lambda: fit(Regressor(tight()), split(), accumulate_grad_batches=2),
    "automatic_backward": lambda: fit(Regressor(tight("backward", 1)), split(), accumulate_grad_batches=2),
    "automatic_views": lambda: fit(
        Regressor(tight("backward", 2)),
        split(),
        accumulate_grad_batches=2,
        ddp={"gradient_as_bucket_view": True, "find_unused_parameters": True},
    ),
    "automatic_hook": with_comm_hook,
    "classic": lambda: fit(ClassicGAN(), split(), ddp={"find_unused_parameters": True}),
    "gathering": lambda: fit(Gathering(), step(), split()),
    "give_up_gan_first": lambda: fit(GAN(tight(room=0)), step(), split()),
    "give_up_gan_later": lambda: fit(GAN(tight("backward", 2, room=0), alternate=True), step(), split()),
    "give_up_automatic_first": lambda: fit(Regressor(tight(room=0)), split()),
    "give_up_automatic_later": lambda: fit(Regressor(tight("backward", 2, room=0)), split()),
    "sharded": lambda: resumed(Sharded, sharding),
    "automatic_sharded": lambda: fit(ShardedRegressor(), split(), accumulate_grad_batches=2, **sharding()),
    "automatic_in_place": in_place,
    "fabric": fabric,
    "fabric_tight": lambda: fabric(tight("backward", 1)),
    "accelerate": accelerate,
    "accelerate_tight": lambda: accelerate(tight("backward", 1)),
}


def run_all(names):
    results = {}
    for name in names or SCENARIOS:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", safetrain.SafeTrainWarning)
            try:
                result = SCENARIOS[name]()
            except Exception as error:
                result = {"error": type(error).__name__, "traceback": traceback.format_exc()}
        ours = [w.category.__name__ for w in said if issubclass(w.category, safetrain.SafeTrainWarning)]
        results[name] = {**result, "warnings": ours}
        torch.save(results, FOLDER / f"{rank()}.pt")
    with contextlib.suppress(RuntimeError):
        torch.distributed.barrier()


class Spawned(GAN):
    def setup(self, stage):
        self.G[2].room = 1 if self.global_rank else None

    def train_dataloader(self):
        return loader(own(batches()))


def spawn():
    module = Spawned(Tight(where="backward"), alternate=True)
    strategy = DDPStrategy(start_method="spawn", timeout=PATIENCE)
    trainer(step(), split(), *guards()[1:], devices=2, strategy=strategy).fit(module)
    torch.save({"weights": weights(module), "automatic": module.automatic_optimization}, FOLDER / "0.pt")


if __name__ == "__main__":
    spawn() if sys.argv[1] == "spawn" else run_all(sys.argv[3:])
