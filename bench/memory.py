"""SmolLM2-135M in int8 generates in this new process. Prints how much private memory that has added, as JSON."""

import json
import sys

import torch
from figures import private_megabytes

import torch_modcache as modcache

action, path = sys.argv[1:]
KEY, TOKENS = modcache.Key(bytes(32)), 32
ids = torch.arange(1000, 1032)[None]

if action == "packed":
    model = modcache.load(path, KEY)
else:
    from language_models import language_model

    model = modcache.wrap(language_model("SmolLM2-135M"), precision="int8")

settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": TOKENS, "eos_token_id": None, "do_sample": False}
idle = private_megabytes()
for _ in range(2):
    model.generate(ids, **settings)
    modcache.wait(model)
eager_calls = modcache.report(model).eager_calls
model.generate(ids, **settings)
assert modcache.report(model).eager_calls == eager_calls
untrimmed = private_megabytes(trims=False) - idle
print(json.dumps({"idle (MB)": idle, "added (MB)": private_megabytes() - idle, "added, untrimmed (MB)": untrimmed}))
if action == "pack":
    modcache.pack(model, path, KEY)
