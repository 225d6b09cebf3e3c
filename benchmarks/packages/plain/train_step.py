"""A training step of a small, randomly initialised Qwen3 that has no Triton in it."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

BATCH, LENGTH, HIDDEN, HEADS, VOCABULARY = 2, 2048, 1024, 8, 16000

torch.manual_seed(0)
torch.set_default_device("cuda")
config = Qwen3Config(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    intermediate_size=3 * HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=HEADS,
    num_key_value_heads=HEADS // 2,
    head_dim=HIDDEN // HEADS,
    tie_word_embeddings=True,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))


def call() -> torch.Tensor:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


if __name__ == "__main__":
    for _ in range(30):
        call()
    torch.cuda.synchronize()
