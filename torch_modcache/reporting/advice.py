"""What a user can do about each reason for an eager call or a miss."""

import re

from torch_modcache.huggingface import version_4

# The first whose pattern is found in the reason applies.
_ADVICE = {
    "first call of its kind|still compiling|in the background": "Call warmup() first to have it compiled at once.",
    "cannot be compared with eager": "If the call needs no gradients, make it inside torch.no_grad().",
    "does not take the values": "Pass values for which no operator in forward raises an error.",
    "cached_only": "Fill the cache by warming up this kind of call without cached_only.",
    "^changed: argument structure": "Calls with other containers or keywords each get a plan, which is done once.",
    "such as a function": "Make the function once, and pass the same one in each call.",
    r"another plan \(changed: argument structure": "Pass the same containers, with as many items, in each call.",
    r"another plan \(changed: input sizes": "Pad the inputs to a few fixed sizes, so that few plans are needed.",
    "each needed another plan|argument values": "Pass a value that varies as a tensor.",
    "sizes stay fixed": "Pad the inputs to a few fixed sizes, so that few plans are needed.",
    "input sizes": "Pass dynamic=True to wrap, or warm up with two sizes, so that one plan serves all sizes.",
    "^changed: ": "If this goes on changing, keep it constant or hold it in a tensor.",
    r"given to torch\.compile": "Remove torch.compile from it, so that its code is cached with the rest.",
    "hook": "Remove the hook when you do not need it, or put it on a smaller module.",
    "branches on a tensor|reads a tensor's memory|depends on a tensor's values": (
        "Use torch.where or a mask in its place, or move that line out of forward."
    ),
    "Python state|iterator": "Keep that state in a buffer and change it in place, or change it outside forward.",
    "no guard|cannot watch|others may share": "Read that value outside forward, and pass it in.",
    "input or output|reads the clock|operating system|a queue|a thread|environment|a setting|torch's seed": (
        "Move that line out of forward."
    ),
    "random module|generator of its own": "Draw from torch's default generator, or pass the draws in as a tensor.",
    "autograd.Function|custom operator|compiled code of": "Write it with torch's own operators to have it compiled.",
    "fake implementation": "Give it one with torch.library.register_fake.",
    "inside a checkpoint": "Wrap the module that contains the checkpoint.",
    "mode is active|transform": "Call the wrapper outside it, or call the plain model there.",
    "subclass|sparse|conjugated|attributes of its own": "Use an ordinary dense tensor in its place.",
    "cannot be taken apart|nested more than": "Pass and return tensors, numbers and plain containers.",
    "size into text|type of a size": "Use the size only as a number.",
    "NumPy array": "Make the array a buffer.",
    "TorchScript": "Wrap the module from before it was scripted.",
    "took over .* s": "Raise TORCH_MODCACHE_TRACE_SECONDS, or wrap smaller modules.",
    "another result than eager|failed with|differs from eager": "Wrap the modules around it, and report it as a bug.",
}


def advice_for(reason: str) -> str | None:
    if version_4.is_named_in(reason):
        return "That line is in transformers 4. Upgrade to transformers 5, in which most models are one graph."
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), None)
