"""Optical flow. `flow[:, 0]` and `flow[:, 1]` say how many pixels right and down each pixel came from."""

from __future__ import annotations

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import safetrain

MIN_SIZE = 16  # OpenCV's DIS needs a few patches to work with.


def reference_flow(current: Tensor, previous: Tensor) -> Tensor:
    """The flow that warps `previous` into `current`, both (n, 3, height, width) from 0 to 1.

    It is OpenCV's Dense Inverse Search (Kroeger et al., 2016), which runs on the CPU and has no weights.
    """
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    # The preset stops at a quarter of the resolution, which leaves too little of a small frame.
    search.setFinestScale(1 if min(current.shape[-2:]) < 256 else 2)
    now, before = (
        (x.detach().float().mean(1) * 255).round().clamp(0, 255).byte().cpu().numpy()
        for x in (current, previous)
    )
    flows = [search.calc(a, b, None) for a, b in zip(now, before, strict=True)]  # type: ignore[call-overload]
    return torch.from_numpy(np.stack(flows)).permute(0, 3, 1, 2).contiguous().to(current)


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """Fetch each pixel from where the flow says it came from. The border is repeated outwards."""
    height, width = image.shape[-2:]
    x = (torch.arange(width, device=flow.device) + flow[:, 0]) * (2 / (width - 1)) - 1
    y = (torch.arange(height, device=flow.device)[:, None] + flow[:, 1]) * (2 / (height - 1)) - 1
    grid = safetrain.cat({"x": x[..., None], "y": y[..., None]}, dim=-1)
    # align_corners: -1 and 1 are the centres of the outer pixels, as the two lines above assume.
    return F.grid_sample(image, grid, padding_mode="border", align_corners=True)


def trust(current: Tensor, previous: Tensor, flow: Tensor) -> Tensor:
    """1 where the flow explains the pixel, and 0 where it doesn't, as at an occlusion."""
    return ((warp(previous, flow) - current).abs().mean(1, keepdim=True) < 0.05).to(flow.dtype)
