"""Deformable attention layers, their inputs, and their usual form in PyTorch, for the CPU and the GPU."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from onnxshift.cases import Case

Levels = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Attention:
    levels: Levels
    queries: int = 0  # none for an encoder, which has one for each pixel
    heads: int = 8
    width: int = 32
    points: int = 4
    batch: int = 1

    def __str__(self) -> str:
        queries = self.queries or sum(height * width for height, width in self.levels)
        levels = "{} levels up to {}x{}".format(len(self.levels), *max(self.levels))
        sizes = f"{levels}, {self.heads} heads of {self.width}, {self.points} points"
        return f"{'decoder' if self.queries else 'encoder'}, {self.batch} x {queries} queries, {sizes}"

    def case(self, dtype: str = "float32") -> Case:
        """Offsets have a deviation of 2 pixels. The op takes in the softmax and the reference points."""
        rng, sizes = np.random.default_rng(0), np.array(self.levels, np.int64)
        centres = np.concatenate([(np.indices(size).reshape(2, -1).T + 0.5) / size for size in sizes])
        value = rng.standard_normal((self.batch, len(centres), self.heads, self.width), np.float32)
        centres = rng.random((self.queries, 2)) if self.queries else centres[:, ::-1]
        shape = (self.batch, len(centres), self.heads, len(sizes) * self.points)
        offsets, logits = (
            2 * rng.standard_normal((*shape, 2), np.float32),
            rng.standard_normal(shape, np.float32),
        )
        reference = np.tile(centres[:, None, None], (self.batch, 1, 1, len(sizes), 1))
        floats = value, offsets, logits, reference, 1 / sizes[None, None, None, :, ::-1]
        first, *rest = (np.ascontiguousarray(array, dtype) for array in floats)
        return Case(str(self), "DeformAttention", (first, sizes, *rest[:2], None, *rest[2:]), {"softmax": 1})


_AT_512 = ((64, 64), (32, 32), (16, 16), (8, 8))
_AT_800 = ((100, 134), (50, 67), (25, 34), (13, 17))
_AT_640 = ((80, 80), (40, 40), (20, 20))

LAYERS = (
    Attention(_AT_512),
    Attention(((76, 102), (38, 51), (19, 26), (10, 13))),
    Attention(_AT_800),
    Attention(((12, 12), (24, 24), (48, 48))),
    Attention(_AT_512, 300),
    Attention(_AT_800, 300),
    Attention(_AT_800, 900),
    Attention(_AT_640, 300),
    Attention(_AT_640, 300, width=14),
    Attention(((36, 36),), 300, heads=16, width=16, points=2),
)


def sample_with_torch(
    value: torch.Tensor, levels: Levels, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The layer in standard ops. `locations` is `[N, queries, heads, levels, points, 2]`, from 0 to 1."""
    batch, _, heads, width = value.shape
    grids, samples = 2 * locations - 1, []
    for level, pixels in enumerate(value.split([rows * columns for rows, columns in levels], dim=1)):
        images = pixels.flatten(2).transpose(1, 2).reshape(batch * heads, width, *levels[level])
        grid = grids[:, :, :, level].transpose(1, 2).flatten(0, 1)
        samples.append(F.grid_sample(images, grid, align_corners=False))
    shares = weights.transpose(1, 2).flatten(0, 1).unsqueeze(1)
    sums = (torch.stack(samples, dim=-2).flatten(-2) * shares).sum(-1)
    return sums.view(batch, heads * width, -1).transpose(1, 2).contiguous()


class TorchLayer(torch.nn.Module):
    """Takes the feeds of `Attention.case`."""

    def __init__(self, levels: Levels) -> None:
        super().__init__()
        self.levels = levels
        self.register_buffer("sizes", torch.tensor(levels).flip(1).unsqueeze(1).float())

    def forward(
        self,
        value: torch.Tensor,
        locations: torch.Tensor,
        weights: torch.Tensor,
        reference: torch.Tensor,
    ) -> torch.Tensor:
        offsets = locations.unflatten(3, (len(self.levels), -1))
        moved = reference.unsqueeze(4) + offsets / self.sizes
        return sample_with_torch(value, self.levels, moved, weights.softmax(-1))
