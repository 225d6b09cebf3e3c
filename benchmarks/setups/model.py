"""A few layers of paged attention, which `server.py` and `ranks.py` decode with."""

import torch
from paged_decode import Pages, attend

ON_GPU = torch.cuda.is_available()


class Decoder:
    def __init__(self, sequences: int) -> None:
        heads, dim, self.longest, layers = (8, 128, 2048, 4) if ON_GPU else (2, 16, 32, 1)
        torch.manual_seed(0)
        with torch.device("cuda" if ON_GPU else "cpu"):
            table = torch.randperm(sequences * self.longest // 16, dtype=torch.int32).view(sequences, -1)
            self.pages = Pages(table, torch.randint(1, self.longest, (sequences,), dtype=torch.int32), size=16)
            self.caches = torch.randn((layers, 2, table.numel(), 16, heads, dim), dtype=torch.bfloat16)
            self.hidden = torch.randn((sequences, heads, dim), dtype=torch.bfloat16)

    def step(self) -> None:
        for keys, values in self.caches:
            self.hidden.add_(attend(self.hidden, keys, values, self.pages)).mul_(0.9)
