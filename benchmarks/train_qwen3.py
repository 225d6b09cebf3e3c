"""Train a Qwen3-shaped model with random weights on Liger's kernels, and print the time of a step."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor, nn

HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 1024, 3072, 16, 8, 128, 32000


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return LigerRMSNormFunction.apply(x, self.weight, 1e-6)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = Norm(HIDDEN), Norm(HIDDEN)
        self.q_norm, self.k_norm = Norm(HEAD_DIM), Norm(HEAD_DIM)
        self.q = nn.Linear(HIDDEN, HEADS * HEAD_DIM, bias=False)
        self.k = nn.Linear(HIDDEN, KV_HEADS * HEAD_DIM, bias=False)
        self.v = nn.Linear(HIDDEN, KV_HEADS * HEAD_DIM, bias=False)
        self.o = nn.Linear(HEADS * HEAD_DIM, HIDDEN, bias=False)
        self.gate = nn.Linear(HIDDEN, MLP, bias=False)
        self.up = nn.Linear(HIDDEN, MLP, bias=False)
        self.down = nn.Linear(MLP, HIDDEN, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        heads = (*x.shape[:2], -1, HEAD_DIM)
        q = self.q_norm(self.q(h).view(heads)).transpose(1, 2)
        k = self.k_norm(self.k(h).view(heads)).transpose(1, 2)
        v = self.v(h).view(heads).transpose(1, 2)
        q, k = LigerRopeFunction.apply(q, k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(LigerSiLUMulFunction.apply(self.gate(h), self.up(h)))


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = Norm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin)
        logits = self.head(self.norm(x))
        return LigerCrossEntropyFunction.apply(logits.flatten(0, 1), targets.flatten(), None)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 20, "layers": 8, "batch": 16, "length": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Model(args.layers).bfloat16()
        batches = torch.randint(VOCABULARY, (args.steps, args.batch, args.length + 1))
        angles = torch.outer(torch.arange(args.length), 1e6 ** -torch.arange(0, 1, 2 / HEAD_DIM)).repeat(1, 1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    times_s = []
    for batch in batches:
        start = time.perf_counter()
        loss = model(batch[:, :-1], batch[:, 1:], cos, sin)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        times_s.append(time.perf_counter() - start)
    print(f"loss {last_loss:.3f}, step {statistics.median(times_s[len(times_s) // 4 :]) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
