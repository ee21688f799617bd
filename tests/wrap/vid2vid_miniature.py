"""A tiny program with vid2vid's interface and its carelessness, to stand in for a checkout."""

import argparse
import contextlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from torch import nn

NUMBERS = dict.fromkeys(
    ["batchSize", "max_frames_per_gpu", "n_scales_spatial", "save_epoch_freq", "niter"], 1
)
NUMBERS |= dict.fromkeys(["input_nc", "output_nc", "n_frames_G", "n_downsample_G", "n_frames_total"], 3)
NUMBERS |= dict.fromkeys(["label_nc", "niter_decay", "nThreads", "n_gpus_gen", "n_layers_D"], 0)
NUMBERS |= dict.fromkeys(["ngf", "ndf", "n_blocks", "n_blocks_local", "print_freq", "display_freq"], 2)
NUMBERS |= {"loadSize": 64, "how_many": 300}
WORDS = {"dataroot": "data", "checkpoints_dir": "checkpoints", "results_dir": "results", "name": "run"}
WORDS |= {"which_epoch": "latest", "load_pretrain": "", "gpu_ids": "0", "fg_labels": "26", "phase": "train"}
WORDS |= {"dataset_mode": "temporal"}
SWITCHES = "continue_train no_vgg fp16 fg use_instance use_real_img no_first_img use_single_G"


class BaseOptions:
    def parse(self, training):
        parser = argparse.ArgumentParser()
        for name, default in (NUMBERS | WORDS).items():
            parser.add_argument(f"--{name}", type=type(default), default=default)
        for name in SWITCHES.split():
            parser.add_argument(f"--{name}", action="store_true")
        opt = parser.parse_args()
        folder = Path(opt.checkpoints_dir, opt.name)
        folder.mkdir(parents=True, exist_ok=True)
        if training:
            with open(folder / "opt.txt", "w") as file:
                file.writelines(f"{name}: {value}\n" for name, value in vars(opt).items())
        return opt


make_grouped_dataset = check_path_valid = None  # The wrapper supplies both.


class Videos:
    def __init__(self, opt):
        self.opt = opt
        kinds = ["A", "B", "inst"][: 2 + opt.use_instance]
        self.paths = {
            kind: sorted(make_grouped_dataset(f"{opt.dataroot}/{opt.phase}_{kind}")) for kind in kinds
        }
        for kind in kinds[1:]:
            check_path_valid(self.paths["A"], self.paths[kind])

    def __len__(self):
        return len(self.paths["A"]) if self.opt.isTrain else len(self.paths["A"][0]) - 2

    def __getitem__(self, index):
        opt, item = self.opt, {"A_path": self.paths["A"][0][0]}
        for kind, videos in self.paths.items():
            paths = videos[index][: opt.n_frames_total + 2] if opt.isTrain else videos[0][index : index + 3]
            pictures = (Image.open(path).resize((opt.loadSize,) * 2, Image.NEAREST) for path in paths)
            item[kind] = torch.tensor(np.dstack(list(pictures)) / 255).float().permute(2, 0, 1)
        return item


def CreateDataset(opt):
    return Videos(opt)


class BaseModel(nn.Module):
    def __init__(self, opt, letter, count, inputs, width):
        super().__init__()
        self.opt = opt
        labels = [f"G{scale}" for scale in range(count)] if letter == "G" else ["D"]
        self.nets = nn.ModuleDict()
        for label in labels:
            hidden = [nn.Conv2d(width, width, 1) for _ in range(3 * opt.n_blocks if letter == "G" else 1)]
            self.nets[label] = nn.Sequential(nn.Conv2d(inputs, width, 1), *hidden, nn.Conv2d(width, 3, 1))
            if opt.continue_train or opt.load_pretrain or not opt.isTrain:
                self.load_network(self.nets[label], label, opt.which_epoch, opt.load_pretrain)
        setattr(self, f"optimizer_{letter}", torch.optim.SGD(self.parameters(), 1e-3))

    def forward(self, frames):
        return sum(net(frames) for net in self.nets.values())

    def load_network(self, network, label, epoch, folder=""):
        folder = folder or Path(self.opt.checkpoints_dir, self.opt.name)
        with contextlib.suppress(OSError, RuntimeError):
            network.load_state_dict(torch.load(Path(folder, f"{epoch}_net_{label}.pth")))

    def save_network(self, network, label, epoch):
        torch.save(
            network.state_dict(), Path(self.opt.checkpoints_dir, self.opt.name, f"{epoch}_net_{label}.pth")
        )

    build_pyr = encode_input = load_single_G = None


class Vid2VidModelG(BaseModel):
    def __init__(self, opt):
        super().__init__(opt, "G", opt.n_scales_spatial, 1 if opt.label_nc else opt.input_nc, opt.ngf)

    def inference(self, frames):
        with torch.no_grad():
            return self(frames)


class FlowNet:
    pass


def save_models(opt, epoch, *models, end_of_epoch=False):
    if epoch % opt.save_epoch_freq == 0:
        for model in models:
            for label, network in model.module.nets.items():
                model.module.save_network(network, label, "latest")
        np.savetxt(Path(opt.checkpoints_dir, opt.name, "iter.txt"), [epoch + 1, 0], fmt="%d")


def init_data():
    return 0


def prepare_data(opt, item, time):
    channels = 1 if opt.label_nc else opt.input_nc
    return item["A"][:, time * channels : (time + 1) * channels], item["B"][:, 3 * time : 3 * time + 3]


def loss_backward(opt, loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train():
    opt = BaseOptions().parse(True)
    loader = torch.utils.data.DataLoader(CreateDataset(opt), batch_size=opt.batchSize)
    modelG = SimpleNamespace(module=Vid2VidModelG(opt))
    modelD = SimpleNamespace(module=BaseModel(opt, "D", 1, 3, opt.ndf))
    progress = Path(opt.checkpoints_dir, opt.name, "iter.txt")
    first = int(np.loadtxt(progress)[0]) if opt.continue_train and progress.exists() else 1
    for epoch in range(first, opt.niter + opt.niter_decay + 1):
        for item in loader:
            chunks = init_data()
            for time in range(opt.n_frames_total):
                given, real = prepare_data(opt, item, time)
                fake, judge, chunks = modelG.module(given), modelD.module, chunks + 1
                loss_backward(opt, (judge(fake) - real).square().mean(), modelG.module.optimizer_G)
                loss_backward(opt, (judge(fake) + real).square().mean(), judge.optimizer_D)
        save_models(opt, epoch, modelG, modelD, end_of_epoch=True)


def generate():
    opt = BaseOptions().parse(False)
    videos, model = CreateDataset(opt), Vid2VidModelG(opt)
    folder = Path(opt.results_dir, opt.name)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(min(len(videos), opt.how_many)):
        model.inference(videos[index]["A"][None, : 1 if opt.label_nc else opt.input_nc])
        (folder / f"fake_B_{index}.jpg").touch()
