import torch
import torch.nn as nn

size = 2048 if torch.cuda.is_available() else 16


class Model(nn.Module):
    """One matrix product, which a library already does well."""

    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.randn(size, size), torch.randn(size, size)]


def get_init_inputs():
    return []
