"""One save or load in this new process. Prints its time and how far it raised the peak of resident memory, as JSON."""

import json
import mmap
import os
import re
import sys
import time
from pathlib import Path

import tensorizer
import torch
from figures import MODELS

import torch_modcache as modcache

action, peer, path, detail = sys.argv[1:]
KEY = modcache.Key(bytes(32))


def weights(megabytes):
    """In a transformer's proportions: for each layer four square matrices, two larger ones, and their biases."""
    layer = [(1024, 1024)] * 4 + [(4096, 1024)] * 2
    shapes = (layer * megabytes)[: megabytes // 8]
    return {f"{n}.{len(shape)}": torch.rand(shape) for n, matrix in enumerate(shapes) for shape in (matrix, matrix[:1])}


def save(state):
    if peer == "modcache":
        modcache.save_encrypted(state, path, KEY)
        return
    if peer == "tensorizer":
        serializer = tensorizer.TensorSerializer(path, encryption=tensorizer.EncryptionParams(KEY.raw))
        serializer.write_state_dict(state)
        serializer.close()
    else:
        torch.save(state, path)
    os.fsync(os.open(path, os.O_RDONLY))


def load(_):
    if peer == "tensorizer":
        key = tensorizer.DecryptionParams.from_key(KEY.raw)
        return dict(tensorizer.TensorDeserializer(path, device="cpu", encryption=key, num_readers=os.cpu_count()))
    return modcache.load_encrypted(path, KEY) if peer == "modcache" else torch.load(path, weights_only=True)


def first_result(ids):
    run = modcache.load(path, KEY) if peer == "modcache" else torch._inductor.aoti_load_package(path)
    run(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert peer != "modcache" or modcache.report(run).subgraphs[1].backend == "native"


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def use_and_free(megabytes):
    """A virtual machine may give idle memory back to its host, and its next use is then many times slower."""
    with mmap.mmap(-1, megabytes * 2**20 * 5 // 4, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(memory, dtype=torch.uint8).zero_()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak


if action == "load, memory just used":
    use_and_free(int(detail))
given = weights(int(detail)) if action == "save" else None
if action == "first_result":
    given = torch.randint(1000, (1, MODELS[detail][1]))
before, start = resident("VmRSS"), time.perf_counter()
result = {"save": save, "first_result": first_result}.get(action, load)(given)
print(json.dumps({"seconds": time.perf_counter() - start, "MiB": resident("VmHWM") - before}))
