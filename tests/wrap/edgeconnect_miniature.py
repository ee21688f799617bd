"""A tiny program with edge-connect's interface and its fault, to stand in for a checkout."""

import argparse
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from scipy.misc import imread, imresize
from skimage.color import rgb2gray
from torch import nn

DEFAULTS = {"MODEL": 1, "MASK": 3, "EDGE": 1, "GAN_LOSS": "nsgan", "GPU": [], "DEVICE": torch.device("cpu")}
ZEROS = ("_INTERVAL", "_WEIGHT", "LR", "SEED", "SIGMA", "_THRESHOLD")


class Config:
    def __init__(self, path):
        vars(self).update(DEFAULTS | yaml.load(Path(path).read_text()), PATH=Path(path).parent)

    def __getattr__(self, name):
        if not name.isupper():
            raise AttributeError(name)
        return 0 if name.endswith(ZEROS) else None


class Dataset:
    def __init__(self, config, part):
        self.data, self.mask_data, self.edge_data = (
            getattr(config, f"{part}{kind}_FLIST") for kind in ("", "_MASK", "_EDGE")
        )
        self.training, self.input_size = part != "TEST", config.INPUT_SIZE

    def load_item(self, index):
        colour = imread(self.data[index])
        colour = self.resize(colour, self.input_size, self.input_size) if self.input_size else colour
        grey = rgb2gray(colour)
        planes = grey, self.load_edge(grey, index), self.load_mask(grey, index)
        return [
            torch.tensor(np.atleast_3d(each)).float().permute(2, 0, 1) for each in (colour / 255, *planes)
        ]

    def load_mask(self, grey, index):
        if not self.mask_data:
            return np.eye(*grey.shape, dtype=bool)
        path = self.mask_data[index % len(self.mask_data)]
        return self.resize(imread(path), *grey.shape, centerCrop=False) > 0

    def load_edge(self, grey, index):
        return self.resize(imread(self.edge_data[index]), *grey.shape) / 255 if self.edge_data else grey > 0.6

    def resize(self, pixels, height, width, centerCrop=True):
        side = min(pixels.shape[:2]) if centerCrop else None
        return imresize(pixels[:side, :side], [height, width])


class EdgeModel(nn.Module):
    inputs, outputs = 3, 1

    def __init__(self, config):
        super().__init__()
        self.config, self.iteration = config, 0
        self.dis_weights_path = config.PATH / f"{type(self).__name__}_dis.pth"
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
        made = self.generator(torch.cat([picture, edges, masks], 1)).sigmoid()
        return made[..., : made.shape[-2] // 4 * 4, : made.shape[-1] // 4 * 4]

    def load(self):
        if self.gen_weights_path.exists():
            saved = torch.load(self.gen_weights_path)
            self.generator.load_state_dict(saved["generator"])
            self.iteration = saved["iteration"]

    def save(self):
        torch.save(
            {"generator": self.generator.state_dict(), "iteration": self.iteration}, self.gen_weights_path
        )
        torch.save({"discriminator": self.discriminator.state_dict()}, self.dis_weights_path)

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
        self.models = {1: [self.edge_model], 2: [self.inpaint_model]}.get(
            config.MODEL, [self.edge_model, self.inpaint_model]
        )
        self.dataset = Dataset(config, "TEST" if config.MODE == 2 else "TRAIN")
        self.results = []

    def save(self):
        for model in self.models:
            model.save()

    def cuda(self, *items):
        return iter(items)

    def batch(self):
        samples = [self.dataset[index] for index in range(self.config.BATCH_SIZE)]
        return self.cuda(*map(torch.stack, zip(*samples, strict=True)))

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
        Path(self.config.RESULTS).mkdir(exist_ok=True)
        for index, path in enumerate(self.dataset.data):
            colour, grey, lines, masks = self.cuda(*(each[None] for each in self.dataset[index]))
            known = lines if self.config.MODEL == 1 else colour
            lines = lines if self.config.MODEL == 2 else self.edge_model(grey, lines, masks)
            made = lines if self.config.MODEL == 1 else self.inpaint_model(colour, lines, masks)
            pixels = (255 * made.where(masks > 0, known)[0]).round().byte().permute(1, 2, 0).squeeze(2)
            Image.fromarray(pixels.numpy()).save(Path(self.config.RESULTS, Path(path).name))


def main(mode):
    parser = argparse.ArgumentParser()
    parser.add_argument("--path", "--checkpoints")
    parser.add_argument("--model", type=int)
    names = {"input": "TEST_FLIST", "mask": "TEST_MASK_FLIST", "edge": "TEST_EDGE_FLIST", "output": "RESULTS"}
    for flag in names:
        parser.add_argument(f"--{flag}")
    flags = parser.parse_args()
    config = Config(Path(flags.path, "config.yml"))
    config.MODE, config.INPUT_SIZE = mode, config.INPUT_SIZE if mode == 1 else 0
    for flag, name in (names | {"model": "MODEL"}).items():
        setattr(config, name, getattr(flags, flag) or getattr(config, name))
    program = EdgeConnect(config)
    for model in program.models:
        model.load()
    program.train() if mode == 1 else program.test()
