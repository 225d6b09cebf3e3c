import torch
import torch.nn as nn

rows, features, width = (32768, 64, 1024) if torch.cuda.is_available() else (8, 32, 48)


class Model(nn.Module):
    """A narrow projection, a residual, a layer norm and a softmax."""

    def __init__(self, features, width):
        super().__init__()
        self.linear = nn.Linear(features, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x, residual):
        return torch.softmax(self.norm(self.linear(x) + residual), dim=-1)


def get_inputs():
    return [torch.randn(rows, features), torch.randn(rows, width)]


def get_init_inputs():
    return [features, width]
