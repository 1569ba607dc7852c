"""A StyleGAN2 generator of ours, with `upfirdn2d` spelled out as its PyTorch ports have it."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

_STYLE = 512
_CHANNELS = {4: 512, 8: 512, 16: 512, 32: 512, 64: 256, 128: 128, 256: 64}


class Resample(nn.Module):
    """Puts `up - 1` zeros after each pixel, pads, and blurs with [1 3 3 1] at a gain of 4."""

    def __init__(self, up: int, before: int, after: int) -> None:
        super().__init__()
        self.up, self.pads = up, [before, after] * 2
        self.register_buffer("filter", torch.outer(*[torch.tensor([1.0, 3, 3, 1]) / 4] * 2))

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        x = functional.pad(x.reshape(-1, height, 1, width, 1, 1), [0, 0, 0, self.up - 1] * 2)
        x = functional.pad(x.view(-1, height * self.up, width * self.up, 1), [0, 0, *self.pads])
        x = x.permute(0, 3, 1, 2).reshape(-1, 1, *x.shape[1:3])
        y = functional.conv2d(x, self.filter.flip(0, 1).view(1, 1, 4, 4)).permute(0, 2, 3, 1)
        return y.reshape(-1, channels, *y.shape[1:3])


class Modulated(nn.Module):
    """A convolution of one image, whose weights the style scales. With `up`, it doubles the size."""

    def __init__(self, channels: int, filters: int, size: int, up: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(filters, channels, size, size) / (channels * size**2) ** 0.5)
        self.style = nn.Linear(_STYLE, channels)
        self.blur = Resample(1, 1, 1) if up else None
        self.bias = nn.Parameter(torch.randn(filters, 1, 1) / 10)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        weight = self.weight * (1 + self.style(style)).view(1, -1, 1, 1)
        if (size := self.weight.shape[-1]) > 1:
            weight = weight * weight.pow(2).sum([1, 2, 3], keepdim=True).add(1e-8).rsqrt()
        if self.blur is None:
            return functional.conv2d(x, weight, padding=size // 2)
        return self.blur(functional.conv_transpose2d(x, weight.transpose(0, 1), stride=2))


class Layer(Modulated):
    def __init__(self, channels: int, filters: int, side: int, up: bool = False) -> None:
        super().__init__(channels, filters, 3, up)
        self.register_buffer("noise", torch.randn(1, 1, side, side) / 10)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        return functional.leaky_relu(super().forward(x, style) + self.noise + self.bias, 0.2) * 2**0.5


class Generator(nn.Module):
    """Makes a 256-pixel image from a `[1, 512]` latent."""

    def __init__(self) -> None:
        super().__init__()
        mapping = ((nn.Linear(_STYLE, _STYLE), nn.LeakyReLU(0.2)) for _ in range(8))
        self.mapping = nn.Sequential(*itertools.chain.from_iterable(mapping))
        self.start = nn.Parameter(torch.randn(1, _CHANNELS[4], 4, 4))
        self.blocks = nn.ModuleList(
            nn.ModuleList([Layer(_CHANNELS[side // 2], filters, side, up=True)] if side > 4 else []).append(
                Layer(filters, filters, side)
            )
            for side, filters in _CHANNELS.items()
        )
        self.colours = nn.ModuleList(Modulated(filters, 3, 1) for filters in _CHANNELS.values())
        self.upsample = Resample(2, 2, 1)

    def forward(self, latent: Tensor) -> Tensor:
        style, x, image = self.mapping(latent), self.start, None
        for block, colour in zip(self.blocks, self.colours, strict=True):
            for layer in block:
                x = layer(x, style)
            detail = colour(x, style) + colour.bias
            image = detail if image is None else detail + self.upsample(image)
        return image
