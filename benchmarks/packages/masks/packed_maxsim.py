"""MaxSim scores for documents whose lengths vary widely."""

import torch
from late_interaction_kernels.varlen import maxsim_varlen

torch.manual_seed(0)
torch.set_default_device("cuda")
lengths = (torch.rand(1024) ** 3 * 1000).int() + 24
documents = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
queries = torch.arange(33, dtype=torch.int32) * 32
q, d = torch.randn(32 * 32, 128, dtype=torch.float16), torch.randn(int(documents[-1]), 128, dtype=torch.float16)


def call() -> torch.Tensor:
    return maxsim_varlen(q, d, queries, documents, 32, 1024)


if __name__ == "__main__":
    for _ in range(30):
        for _ in range(4):
            call()
    torch.cuda.synchronize()
