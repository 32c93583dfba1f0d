"""A tensor's values as bytes, for files, messages and digests."""

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """In row-major order. Values that already lie that way in the CPU's memory are not copied."""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
    # One element, or none, counts as contiguous at any stride, but a view as bytes needs a stride of 1.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return memoryview(dense.view(torch.uint8).numpy())  # type: ignore[arg-type]
