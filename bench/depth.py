"""Prints the seconds from `wrap` to fully compiled, for a BERT of the given depth."""

import sys
import time

import torch
import transformers

import torch_modcache as modcache

config = transformers.BertConfig(
    num_hidden_layers=int(sys.argv[1]), hidden_size=128, intermediate_size=512, num_attention_heads=4
)
model, ids = transformers.BertModel(config).eval(), torch.randint(1000, (1, 32))
with torch.no_grad():
    start = time.perf_counter()
    modcache.warmup(modcache.wrap(model, strict=True), ids)
print(time.perf_counter() - start)
