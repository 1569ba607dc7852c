"""A small deformable network of ours, trained on the spot to read warped digits drawn over photographs."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional
from torchvision.ops import DeformConv2d

SIDE = 24
_BATCH = 32


class _Deformable(nn.Module):
    """As in CenterNet: one convolution makes the offsets and the mask."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__()
        self.field = nn.Conv2d(channels, 27, 3, stride, 1)
        self.deform = DeformConv2d(channels, filters, 3, stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(filters)
        for parameter in self.field.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        offset, logits = self.field(x).split([18, 9], 1)
        return self.norm(self.deform(x, offset, logits.sigmoid())).relu()


@functools.cache
def _glyphs() -> torch.Tensor:
    images = [Image.new("L", (2 * SIDE, 2 * SIDE)) for _ in range(10)]
    for digit, image in enumerate(images):
        font = ImageFont.load_default(1.7 * SIDE)
        ImageDraw.Draw(image).text((SIDE, SIDE), str(digit), 255, font, "mm", stroke_width=1)
    return torch.from_numpy(np.stack(images)[:, None] / np.float32(255))


def draw(photographs: Sequence[np.ndarray], count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Images and their digits. Each photograph is `[3, height, width]`."""
    rng = np.random.default_rng(seed)
    labels = torch.from_numpy(rng.integers(10, size=count))
    warps = np.eye(2, 3) + rng.uniform(-0.25, 0.25, (count, 2, 3))
    grid = functional.affine_grid(torch.from_numpy(warps).float(), [count, 1, SIDE, SIDE], False)
    ink = functional.grid_sample(_glyphs()[labels], grid, align_corners=False)
    patches = []
    for index in rng.integers(len(photographs), size=count):
        top, left = rng.integers(np.array(photographs[index].shape[1:]) - SIDE)
        patches.append(photographs[index][:, top : top + SIDE, left : left + SIDE])
    colours = torch.from_numpy(rng.uniform(0.5, 2.5, (count, 3, 1, 1))).float()
    return torch.lerp(0.6 * torch.from_numpy(np.stack(patches)), colours, ink), labels


def train(photographs: Sequence[np.ndarray], steps: int = 1000) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(_Deformable(16, 32, 2), _Deformable(32, 32, 2), _Deformable(32, 64, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        images, labels = draw(photographs, _BATCH, step)
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        schedule.step()
    return network.eval()
