"""Without a GPU, Triton's driver stands in for an H100. This answers a package that then asks torch about the card."""

from typing import Any

import torch

_cuda: Any = torch.cuda
_cuda.get_device_name = lambda *_: "NVIDIA H100"
_cuda.get_device_capability = lambda *_: (9, 0)
