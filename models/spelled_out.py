"""PyTorch modules that spell a layer out in standard ops, in the ways that public code does."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DCNv3(nn.Module):
    """InternImage's layer without its CUDA op. Its inputs are the image, offsets and mask, channels last."""

    def __init__(
        self, groups: int, stride: int = 1, dilation: int = 1, scale: float = 1.0, centre: bool = True
    ) -> None:
        super().__init__()
        self.groups, self.stride, self.dilation, self.scale = groups, stride, dilation, scale
        self.taps = [tap for tap in range(9) if centre or tap != 4]

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        reach, groups, taps = self.dilation, self.groups, len(self.taps)
        x = functional.pad(x, [0, 0, reach, reach, reach, reach])
        batch, height, width, channels = x.shape
        rows, columns = offset.shape[1:3]
        ys, xs = torch.meshgrid(self._centres(height), self._centres(width), indexing="ij")
        centres = torch.stack([xs.reshape(1, -1) / width, ys.reshape(1, -1) / height], -1)
        dx, dy = torch.meshgrid(*[torch.linspace(-reach, reach, 3)] * 2, indexing="ij")
        kernel = torch.stack([dx / width, dy / height], -1).reshape(9, 2)
        kernel = (kernel if taps == 9 else kernel[self.taps]).repeat(groups, 1)
        base = (centres.reshape(1, rows, columns, 1, 2) + kernel * self.scale).repeat(batch, 1, 1, 1, 1)
        size = torch.stack([torch.ones(()) * width, torch.ones(()) * height]).repeat(groups * taps)
        grid = 2 * (base.flatten(3) + offset * self.scale / size) - 1

        planes = x.view(batch, height * width, channels).transpose(1, 2)
        planes = planes.reshape(batch * groups, channels // groups, height, width)
        grid = grid.view(batch, rows * columns, groups, taps, 2).transpose(1, 2).flatten(0, 1)
        mask = mask.view(batch, rows * columns, groups, taps).transpose(1, 2)
        samples = functional.grid_sample(planes, grid, align_corners=False)
        y = (samples * mask.reshape(batch * groups, 1, rows * columns, taps)).sum(-1)
        return y.view(batch, channels, rows * columns).transpose(1, 2).reshape(batch, rows, columns, -1)

    def _centres(self, size: int) -> Tensor:
        first, count = self.dilation + 0.5, (size - 2 * self.dilation - 1) // self.stride + 1
        return torch.linspace(first, first + (count - 1) * self.stride, count)


class DCNv3Block(nn.Module):
    """The same, with the layers that predict its offsets and mask."""

    def __init__(self, channels: int, layer: DCNv3) -> None:
        super().__init__()
        depth = layer.groups * len(layer.taps)
        self.layer, self.project = layer, nn.Linear(channels, channels)
        self.context = nn.Conv2d(channels, channels, 3, layer.stride, 1, groups=channels)
        self.norm = nn.LayerNorm(channels)
        self.offset, self.mask = nn.Linear(channels, 2 * depth), nn.Linear(channels, depth)

    def forward(self, x: Tensor) -> Tensor:
        context = functional.gelu(self.norm(self.context(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)))
        sizes = context.shape[:3]
        mask = self.mask(context).reshape(*sizes, self.layer.groups, -1).softmax(-1).reshape(*sizes, -1)
        return self.layer(self.project(x), 4 * self.offset(context), mask)


class FourGathers(nn.Module):
    """pytorch-deform-conv-v2's layer. Its offsets are every dy, then every dx."""

    def __init__(self, channels: int, filters: int, size: int = 3, stride: int = 1, border: int = 1) -> None:
        super().__init__()
        self.size, self.stride, self.border, self.taps = size, stride, border, size * size
        self.conv = nn.Conv2d(channels, filters, size, size, bias=False)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        x, taps, size = functional.pad(x, [self.border] * 4), self.taps, self.size
        batch, channels, (rows, columns) = x.size(0), x.size(1), offset.shape[2:]
        position = (self._base(rows, columns) + offset).permute(0, 2, 3, 1)
        floor = position.floor()
        low, high = self._clamp(floor, x).long(), self._clamp(floor + 1, x).long()
        position, samples = self._clamp(position, x), None
        for is_low in ((True, True), (False, False), (True, False), (False, True)):
            row, column = (low if each else high for each in is_low)
            corner = row if row is column else torch.cat([row[..., :taps], column[..., taps:]], -1)
            gaps = [
                corner[..., half].float() - position[..., half] for half in (slice(taps), slice(taps, None))
            ]
            shares = [1 + gap if each else 1 - gap for gap, each in zip(gaps, is_low, strict=True)]
            index = (corner[..., :taps] * x.size(3) + corner[..., taps:]).unsqueeze(1)
            index = index.expand(-1, channels, -1, -1, -1).reshape(batch, channels, -1)
            pixels = x.view(batch, channels, -1).gather(-1, index).view(batch, channels, rows, columns, taps)
            term = (shares[0] * shares[1]).unsqueeze(1) * pixels
            samples = term if samples is None else samples + term
        if mask is not None:
            samples = samples * torch.cat([mask.permute(0, 2, 3, 1).unsqueeze(1)] * self.conv.in_channels, 1)
        lines = [samples[..., at : at + size] for at in range(0, taps, size)]
        patches = torch.cat([line.reshape(batch, channels, rows, columns * size) for line in lines], -1)
        return self.conv(patches.view(batch, channels, rows * size, columns * size))

    def _base(self, rows: int, columns: int) -> Tensor:
        steps = (torch.arange(1, count * self.stride + 1, self.stride) for count in (rows, columns))
        centres = [
            each.flatten().view(1, 1, rows, columns).repeat(1, self.taps, 1, 1)
            for each in torch.meshgrid(*steps, indexing="ij")
        ]
        kernel = torch.meshgrid(*[torch.arange(self.size) - self.size // 2] * 2, indexing="ij")
        return torch.cat(centres, 1).float() + torch.cat(kernel).view(1, -1, 1, 1).float()

    def _clamp(self, pairs: Tensor, x: Tensor) -> Tensor:
        ys, xs = pairs[..., : self.taps], pairs[..., self.taps :]
        return torch.cat([ys.clamp(0, x.size(2) - 1), xs.clamp(0, x.size(3) - 1)], -1)


class FourGathersBlock(nn.Module):
    """The same, with the layers that predict its offsets and mask."""

    def __init__(self, layer: FourGathers, masked: bool = True) -> None:
        super().__init__()
        self.layer, channels = layer, layer.conv.in_channels
        self.offset = nn.Conv2d(channels, 2 * layer.taps, 3, layer.stride, 1)
        self.mask = nn.Conv2d(channels, layer.taps, 3, layer.stride, 1) if masked else None

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, 4 * self.offset(x), self.mask and self.mask(x).sigmoid())


class ChannelsInBatch(nn.Module):
    """`upfirdn2d` as StyleGAN2's ports have it. With `minor`, the channels go last first, as in GPEN."""

    def __init__(self, taps: list[float], pads: tuple[int, int], down: int = 2, minor: bool = False) -> None:
        super().__init__()
        self.pads, self.down, self.minor = pads, down, minor
        self.register_buffer("filter", torch.outer(*[torch.tensor(taps) / sum(taps)] * 2))

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        depth, size, grown = channels if self.minor else 1, len(self.filter), sum(self.pads)
        x = x.permute(0, 2, 3, 1) if self.minor else x.reshape(-1, height, width, 1)
        x = functional.pad(x.reshape(-1, height, 1, width, 1, depth), [0] * 8).view(-1, height, width, depth)
        x = functional.pad(x, [0, 0, *[max(pad, 0) for pad in self.pads] * 2])
        first, last = (max(-pad, 0) for pad in self.pads)
        x = x[:, first : x.shape[1] - last, first : x.shape[2] - last].permute(0, 3, 1, 2)
        x = x.reshape(-1, 1, height + grown, width + grown)
        y = functional.conv2d(x, self.filter.flip(0, 1).view(1, 1, size, size))
        y = y.reshape(-1, depth, height + grown - size + 1, width + grown - size + 1)
        if self.minor:
            return y[:, :, :: self.down, :: self.down]
        y = y.permute(0, 2, 3, 1)[:, :: self.down, :: self.down]
        return y.reshape(-1, channels, *[(each + grown - size) // self.down + 1 for each in (height, width)])


class BlurThenSlice(nn.Module):
    """`upfirdn2d` as NVlabs has it: one depthwise Conv or a separable pair, then every `down`th pixel."""

    def __init__(
        self, channels: int, taps: list[float], pads: tuple[int, int], down: int = 2, pair: bool = False
    ) -> None:
        super().__init__()
        self.channels, self.pads, self.down, self.pair = channels, pads, down, pair
        self.register_buffer("taps", torch.tensor(taps) / sum(taps))

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        x = functional.pad(x.reshape(batch, channels, height, 1, width, 1), [0] * 6)
        x = functional.pad(x.reshape(batch, channels, height, width), [max(pad, 0) for pad in self.pads] * 2)
        first, last = (max(-pad, 0) for pad in self.pads)
        x = x[:, :, first : x.shape[2] - last, first : x.shape[3] - last]
        row = self.taps.flip(0)[None]
        for taps in (row, row.T) if self.pair else (row.T * row,):
            x = functional.conv2d(x, taps.repeat(self.channels, 1, 1, 1), groups=self.channels)
        return x[:, :, :: self.down, :: self.down]
