"""Times `warmup(fast.generate)` of SmolLM2-135M in int8 with default options, after the imports."""

import json
import os
import time

from language_models import language_model, real_text, token_times

import torch_modcache as modcache

model, ids = language_model("SmolLM2-135M"), real_text(1, 32)
start, used = time.perf_counter(), sum(os.times()[:4])
fast = modcache.wrap(model, precision="int8")
modcache.warmup(fast.generate, ids, attention_mask=ids * 0 + 1, max_new_tokens=4, do_sample=False)
seconds, used = time.perf_counter() - start, sum(os.times()[:4]) - used
traces = modcache.report(fast).traces
for rows, length in ((1, 50), (4, 20)):
    token_times(fast, real_text(rows, length), 3)
assert (modcache.report(fast).eager_calls, modcache.report(fast).traces) == (0, traces), modcache.report(fast)
print(json.dumps({"seconds": seconds, "CPU seconds": used, "traces": traces}))
