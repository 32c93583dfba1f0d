"""Times 200 requests of mixed sizes in this new process, to the plain model and then to its wrapper. Prints JSON."""

import json
import random
import sys
import time

import torch
from figures import load

import torch_modcache as modcache
from torch_modcache.demo.timing import seconds

torch.set_num_threads(1)  # which leaves a core free
torch.set_grad_enabled(False)
model, _ = load(sys.argv[1])
draw, requests = random.Random(0), []
for _ in range(200):
    batch, length = draw.choice([1, 1, 1, 2, 3, 4, 8]), draw.randint(4, 96)
    lengths = torch.tensor([length, *(draw.randint(2, length) for _ in range(batch - 1))])
    mask = (torch.arange(length) < lengths[:, None]).long()
    requests.append({"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask})


def times(module, pause):
    found = []
    for request in requests:
        found.append(seconds(lambda request=request: module(**request)))
        time.sleep(pause)
    return found


eager, fast = times(model, 0), modcache.wrap(model)
ours = times(fast, 0.3)  # slowly enough to take in the switch to compiled code
print(json.dumps({"eager": eager, "modcache": ours, "compiled": modcache.report(fast).compiled_calls}))
