"""Small GANs of the kinds that people train, for setting time against memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class Game:
    G: nn.Module
    D: nn.Module
    shape: tuple[int, ...]
    has_penalty: bool = False


class Block(nn.Sequential):
    """A stretch that someone would put under `torch.utils.checkpoint`."""


class Residual(Block):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Skip(nn.Module):
    """One level of a U-Net."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.down = Block(*_unit(width, width), *_unit(width, width))
        inner = [Skip(width, depth - 1)] if depth else []
        self.inner = nn.Sequential(nn.AvgPool2d(2), *inner, nn.Upsample(scale_factor=2))
        self.up = Block(*_unit(2 * width, width), *_unit(width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


class Dense(Block):
    """As in ESRGAN, each layer reads all the earlier ones."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__(
            *(nn.Conv2d(width + i * growth, growth if i < 4 else width, 3, 1, 1) for i in range(5))
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        *layers, last = self
        for layer in layers:
            maps.append(F.leaky_relu(layer(torch.cat(maps, 1)), 0.2, inplace=True))
        return x + 0.2 * last(torch.cat(maps, 1))


def _unit(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]


def _patches() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(16, 1, 4, 2, 1)
    )


def _between_pixels(width: int, *body: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, width, 1), *body, nn.Conv2d(width, 3, 1))


def residual() -> Game:
    def half() -> list[nn.Module]:
        return [nn.ReflectionPad2d(1), nn.Conv2d(48, 48, 3), nn.InstanceNorm2d(48)]

    blocks = [Residual(*half(), nn.ReLU(inplace=True), *half()) for _ in range(6)]
    return Game(_between_pixels(48, *blocks), _patches(), (1, 3, 64, 64))


def penalty() -> Game:
    G = _between_pixels(32, *(Block(*_unit(32, 32), *_unit(32, 32)) for _ in range(6)))
    D = nn.Sequential(*_unit(3, 32), *_unit(32, 32), *_unit(32, 32), nn.Dropout(0.1), nn.Conv2d(32, 1, 3))
    return Game(G, D, (4, 3, 24, 24), has_penalty=True)


def transformer() -> Game:
    layers = [
        nn.TransformerEncoderLayer(64, 4, 256, 0.0, F.gelu, batch_first=True, norm_first=True)
        for _ in range(8)
    ]
    return Game(nn.Sequential(*map(Block, layers)), nn.Linear(64, 1), (16, 64, 64))


def unet() -> Game:
    return Game(_between_pixels(32, Skip(32, 3)), _patches(), (2, 3, 48, 48))


def dense() -> Game:
    return Game(_between_pixels(32, *(Dense(32, 16) for _ in range(6))), _patches(), (1, 3, 48, 48))


def audio() -> Game:
    def block(dilation: int) -> nn.Module:
        convs = (nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3, 1, d, d)) for d in (dilation, 1))
        return Residual(*(layer for conv in convs for layer in (nn.LeakyReLU(0.1), conv)))

    G = nn.Sequential(
        nn.Conv1d(1, 32, 7, 1, 3), *map(block, (1, 3, 5) * 3), nn.Conv1d(32, 1, 7, 1, 3), nn.Tanh()
    )
    return Game(
        G, nn.Sequential(nn.Conv1d(1, 16, 15, 4), nn.LeakyReLU(0.1), nn.Conv1d(16, 1, 3)), (2, 1, 2048)
    )


GAMES: dict[str, Callable[[], Game]] = {
    game.__name__: game for game in (residual, penalty, transformer, unet, dense, audio)
}
