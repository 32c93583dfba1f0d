"""Encrypted state_dicts."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.encryption import container
from torch_modcache.encryption.container import Sealing
from torch_modcache.encryption.files import PathLike, Readable
from torch_modcache.encryption.header import WEIGHTS
from torch_modcache.encryption.keys import KeyLike, Keys
from torch_modcache.encryption.left_out_buffers import made_afresh
from torch_modcache.encryption.names import plain_name
from torch_modcache.encryption.segments import Progress
from torch_modcache.encryption.tensors import FILE, Tensors, as_member, obstacle, views_of
from torch_modcache.encryption.times import Duration, End
from torch_modcache.errors import UnsupportedFileError, WeightsMismatchError
from torch_modcache.process.interrupts import imports_uninterrupted

_MOST_NAMED = 5


def save_encrypted(
    model_or_state_dict: torch.nn.Module | Mapping[str, torch.Tensor],
    path: PathLike,
    key: Keys | None = None,
    expires_in: Duration = None,
    *,
    sign: KeyLike | None = None,
    progress: Progress | None = None,
    expires: End = None,
) -> Any:
    """Writes the weights as one encrypted file, and returns the key.

    Args:
        key: A `Key`, `Passphrase` or `PublicKey`, a key's text or file, or a list of these.
            None: $TORCH_MODCACHE_KEY, else a new random key, under which no existing file is replaced.
        expires_in: Seconds or a timedelta, after which loading is refused.
        expires: In its place, a date, which lasts to its end in UTC; a datetime; or either as ISO text.
        sign: A `SigningKey`.
        progress: Called with each number of bytes written, from several threads.
    """
    sealing, given = Sealing.of(key, expires_in, sign, expires), model_or_state_dict
    sealing.require_writable(path)
    extras: dict[str, torch.Tensor] = {}
    if isinstance(given, torch.nn.Module):
        state = given.state_dict()
        extras = {name: buffer for name, buffer in given.named_buffers(remove_duplicate=False) if name not in state}
        extras = {name: buffer for name, buffer in extras.items() if not obstacle(name, buffer)}
        state, extras = ({plain_name(given, name): one for name, one in part.items()} for part in (state, extras))
    elif isinstance(given, Mapping):
        state = dict(given)
    else:
        raise TypeError(f"expected a model or a state_dict, not a {type(given).__name__}")
    container.write(path, WEIGHTS, [as_member(state | extras, extras)], sealing, progress)
    return sealing.keys


def load_encrypted(
    path_or_bytes_or_file: Readable,
    key: Keys | None = None,
    *,
    trusted: Keys | None = None,
    license: Readable | None = None,
) -> dict[str, torch.Tensor]:
    """Decrypts a state_dict into memory. Its tensors are on the CPU, and are views of one buffer.

    Args:
        key: A `Key`, `Passphrase` or `PrivateKey`, a key's text or file, or a list to try. None: $TORCH_MODCACHE_KEY.
        trusted: One or more `VerifyKey`s. With these, a file that none of them has signed is refused.
        license: What `issue_license` has written. The key is then the customer's `PrivateKey`.
    """
    with container.opening(path_or_bytes_or_file, key, trusted, WEIGHTS, license) as opened:
        loaded = views_of(*opened.decrypt())
    if loaded.extras and not loaded.state and any(name.startswith(FILE) for name in loaded.extras):
        raise UnsupportedFileError(
            "the file holds a folder whose weights are all in sub-folders; open it with load_folder"
        )
    return loaded.state


@imports_uninterrupted()
def load_into(model: torch.nn.Module, loaded: Tensors) -> None:
    """Gives the model the decrypted tensors themselves where it can. Parameters keep their identity and ties."""
    wanted = model.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # A file has the names of a wrapped model if an earlier release wrote it, and else those of the plain one.
    own_names = {plain_name(model, name): name for name in (*wanted, *buffers)}
    state, extras = ({own_names.get(name, name): tensor for name, tensor in part.items()} for part in loaded)
    # Older checkpoints have buffers that the model has since stopped saving.
    extras |= {name: state.pop(name) for name in list(state) if name in buffers and name not in wanted}
    # Tied weights are often stored under one of their names only.
    sources = {id(wanted[name]): tensor for name, tensor in state.items() if name in wanted}
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in wanted:
            wanted[name] = buffer
            if (value := extras[name] if name in extras else made_afresh(model, name)) is not None:
                sources[id(buffer)] = value
    _require_match(wanted, state, sources, set(model.state_dict()))

    lazy = any(map(torch.nn.parameter.is_lazy, wanted.values()))
    if lazy or any(id(tensor) not in own for tensor in wanted.values()):  # only the model knows where these go
        model.load_state_dict({name: sources[id(tensor)] for name, tensor in wanted.items()})
        return
    taken: set[int] = set()
    replacements = {}
    with torch.inference_mode(False), torch.no_grad():
        for target in {id(tensor): tensor for tensor in wanted.values()}.values():
            source = sources[id(target)]
            # What is tied in the file need not be in the model.
            value = source.to(target.dtype, copy=id(source) in taken)
            taken.add(id(source))
            if target.is_meta:
                is_parameter = isinstance(target, torch.nn.Parameter)
                replacements[id(target)] = torch.nn.Parameter(value, target.requires_grad) if is_parameter else value
            elif target.is_cpu and target.is_contiguous() and not target.is_inference():
                target.data = value
            else:
                with torch.inference_mode(target.is_inference()), torch.no_grad():
                    target.copy_(value)
    for module in model.modules():
        for table in (vars(module)[internals.PARAMETERS], vars(module)[internals.BUFFERS]):
            table.update({name: replacements[id(old)] for name, old in table.items() if id(old) in replacements})


def _require_match(
    wanted: dict[str, Any], state: dict[str, torch.Tensor], sources: dict[int, torch.Tensor], saved: set[str]
) -> None:
    found = {name: sources[id(tensor)] for name, tensor in wanted.items() if id(tensor) in sources}
    faults = {
        "missing from the file": [name for name in wanted if name not in found and name in saved],
        "that only __init__ can make, so build the model with its buffers off the meta device": [
            name for name in wanted if name not in found and name not in saved
        ],
        "not in the model": [name for name in state if name not in wanted],
        "of another shape": [
            f"{name} ({list(tensor.shape)} in the file, {list(wanted[name].shape)} in the model)"
            for name, tensor in found.items()
            if not torch.nn.parameter.is_lazy(wanted[name]) and tensor.shape != getattr(wanted[name], "shape", None)
        ],
    }
    parts = [
        f"{len(names)} {fault}: {', '.join(names[:_MOST_NAMED])}{', ...' * (len(names) > _MOST_NAMED)}"
        for fault, names in faults.items()
        if names
    ]
    if parts:
        raise WeightsMismatchError(f"the weights do not fit the model, which is unchanged; {'; '.join(parts)}")
