"""A tiny program with edge-connect's interface and its fault, to stand in for a checkout."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


class Dataset:
    def __init__(self, files, masks):
        self.data, self.mask_data = self.load_flist(files), self.load_flist(masks)

    def __len__(self):
        return len(self.data)

    def load_flist(self, path):
        return np.genfromtxt(path, dtype=np.str) if Path(path).is_file() else []

    def load_mask(self, path):
        import scipy.misc

        return scipy.misc.imread(path)

    load_edge = load_mask


class EdgeModel(nn.Module):
    inputs, outputs = 3, 1

    def __init__(self, config):
        super().__init__()
        self.iteration = 0
        self.gen_weights_path = config.PATH / f"{type(self).__name__}_gen.pth"
        self.generator = nn.Conv2d(self.inputs, self.outputs, 3, padding=1)
        self.discriminator = nn.Sequential(
            nn.utils.spectral_norm(nn.Conv2d(self.outputs, 2, 3)), nn.Tanh(), nn.Conv2d(2, 1, 3)
        )
        self.gen_optimizer, self.dis_optimizer = (
            torch.optim.Adam(network.parameters(), betas=(config.BETA1, config.BETA2))
            for network in (self.generator, self.discriminator)
        )

    def forward(self, picture, edges, masks):
        return self.generator(torch.cat([picture, edges, masks], 1)).sigmoid()

    def process(self, picture, edges, masks):
        self.iteration += 1
        self.zero_grad()
        made, truth = self(picture, edges, masks), edges if self.outputs == 1 else picture
        dis_loss = self.discriminator(made.detach()).exp().mean() - self.discriminator(truth).mean()
        gen_loss = (made - truth).square().mean() / torch.mean(masks)
        gen_loss -= self.discriminator(made).mean()
        return made, gen_loss, dis_loss, [("l_g", gen_loss.item())]

    def backward(self, gen_loss, dis_loss):
        for loss, optimizer in [(dis_loss, self.dis_optimizer), (gen_loss, self.gen_optimizer)]:
            loss.backward()
            optimizer.step()


class InpaintingModel(EdgeModel):
    inputs, outputs = 5, 3


class EdgeConnect:
    def __init__(self, config):
        self.config = config
        self.edge_model, self.inpaint_model = EdgeModel(config), InpaintingModel(config)
        self.train_dataset = Dataset(config.TRAIN_FLIST, config.TRAIN_MASK_FLIST)
        self.val_dataset = Dataset(config.VAL_FLIST, config.VAL_MASK_FLIST)
        self.results = []

    def cuda(self, *items):
        return iter(items)

    def batch(self):
        colour = torch.rand(self.config.BATCH_SIZE, 3, self.config.INPUT_SIZE, self.config.INPUT_SIZE)
        masks = colour[:, 1:2] < torch.linspace(0.1, 0.7, len(colour)).view(-1, 1, 1, 1)
        return self.cuda(colour, colour.mean(1, keepdim=True), (colour[:, :1] > 0.8).float(), masks.float())

    def losses(self):
        colour, grey, lines, masks = self.batch()
        pending = []
        if self.config.MODEL in (1, 4):
            made, *losses, logs = self.edge_model.process(grey, lines, masks)
            pending.append((self.edge_model, losses))
        if self.config.MODEL == 3:
            made = self.edge_model(grey, lines, masks).detach()
        if self.config.MODEL != 1:
            lines = lines if self.config.MODEL == 2 else torch.where(masks > 0, made, lines)
            made, *losses, logs = self.inpaint_model.process(colour, lines, masks)
            pending.append((self.inpaint_model, losses))
        self.results.append((made * masks, logs))
        return pending

    def train(self):
        for _ in range(self.config.MAX_ITERS):
            for model, losses in self.losses():
                model.backward(*losses)
            if self.config.SAMPLE_INTERVAL:
                self.sample()

    def eval(self):
        self.losses()

    def sample(self):
        self.results.append((self.edge_model(*list(self.batch())[1:]), []))

    def test(self):
        self.sample()


def main(mode):
    folder = Path(sys.argv[sys.argv.index("--checkpoints") + 1])
    config = SimpleNamespace(**json.loads((folder / "config.yml").read_text()), PATH=folder)
    config.MODE, config.DEVICE = mode, torch.device("cpu")
    program = EdgeConnect(config)
    program.train() if mode == 1 else program.test()
