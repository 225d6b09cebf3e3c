"""Assigns 65,536 samples to the cells of a semi-discrete transport plan."""

import torch
from flash_sinkhorn import c_transform_fwd

torch.manual_seed(0)
SAMPLES, SITES, DIM = 65536, 16384, 64
samples = torch.randn(SAMPLES, DIM, device="cuda")
sites = torch.randn(SITES, DIM, device="cuda")
potential = torch.randn(SITES, device="cuda")


def call():
    return c_transform_fwd(samples, sites, potential)


if __name__ == "__main__":
    for step in range(30):  # noqa: B007
        for _ in range(3):
            call()
    torch.cuda.synchronize()
