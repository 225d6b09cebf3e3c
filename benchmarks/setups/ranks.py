"""Each rank decodes a batch of another size, and they add up their results. Run it with torchrun."""

import torch.distributed as dist
from model import ON_GPU, Decoder

dist.init_process_group("gloo")
decoder = Decoder(sequences=(8 if ON_GPU else 1) * (1 + dist.get_rank()))
for _ in range(30 if ON_GPU else 3):
    for _ in range(8 if ON_GPU else 1):
        decoder.step()
    dist.all_reduce(decoder.hidden.float().norm().cpu())
dist.destroy_process_group()
