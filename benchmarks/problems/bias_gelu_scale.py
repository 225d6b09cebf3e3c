import torch
import torch.nn as nn

rows, width = (8192, 4096) if torch.cuda.is_available() else (8, 48)


class Model(nn.Module):
    """Adds a bias, applies GELU and scales the result."""

    def __init__(self, width, scale):
        super(Model, self).__init__()  # noqa: UP008 (as the format's own problems have it)
        self.bias = nn.Parameter(torch.randn(width))
        self.scale = scale

    def forward(self, x):
        """`x` has a row for each token."""
        return torch.nn.functional.gelu(x + self.bias) * self.scale


def get_inputs():
    return [torch.rand(rows, width)]


def get_init_inputs():
    return [width, 0.5]
