"""The activations of VGG-19 that perceptual losses compare."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from examples.common.borrowed import vgg

HUB_NAME, layers, load = vgg.HUB_NAME, vgg.layers, vgg.load


class Activations(nn.Module):
    """Gives relu1_1, relu2_1, relu3_1, relu4_1 and relu5_1 for RGB images that run from 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, features: nn.Sequential) -> None:
        super().__init__()
        ends = (2, 7, 12, 21, 30)
        self.stages = nn.ModuleList(features[a:b] for a, b in zip((0, *ends), ends, strict=False))
        # ImageNet's statistics, with which the weights were trained.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = [(images - self.mean) / self.std]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return outputs[1:]
