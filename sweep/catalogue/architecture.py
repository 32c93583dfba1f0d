"""What an entry of the catalogue is, and the settings and inputs that many entries share."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

VOCABULARY = 99
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FIRST_WORD = 10  # the ids below it are left for special tokens
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {"vocab_size": VOCABULARY, **LAYERS, **SPECIAL_TOKENS}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
TWO_STACKS = {
    "d_model": 32,
    **{f"{stack}_layers": 1 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")},
}
PATCHES = {**LAYERS, "image_size": 32, "patch_size": 8}


class Size(NamedTuple):
    batch: int
    length: int
    scale: int  # an image's side is this many times the model's largest stride


# The third lies between the others in length, and beyond them in the rest.
SIZES = (Size(2, 7, 2), Size(3, 13, 3), Size(5, 10, 4))

Inputs = Callable[[Size], tuple[Any, ...] | dict[str, Any]]  # gives positional arguments, or named ones


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[[], torch.nn.Module]
    inputs: Inputs
    prompt: Inputs | None = None  # the arguments of `generate`, if the model has it
    method: str = "__call__"


def from_transformers(name, class_name, settings, inputs, prompt=None, method="__call__"):
    def build():
        kind = getattr(transformers, class_name)
        return kind(kind.config_class(**copy.deepcopy(settings)))

    return Architecture(name, build, inputs, prompt, method)


def words(batch, length):
    return torch.randint(FIRST_WORD, VOCABULARY, (batch, length))


def padded_on_the_right(size):
    mask = torch.ones(size.batch, size.length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": words(size.batch, size.length) * mask, "attention_mask": mask}


def padded_on_the_left(size):
    return {name: tensor.flip(1) for name, tensor in padded_on_the_right(size).items()}


def with_target(source):
    return lambda size: {**source(size), "decoder_input_ids": words(size.batch, size.length - 1)}


def images(stride, **more):
    return lambda size: {"pixel_values": torch.randn(size.batch, 3, stride * size.scale, stride * size.scale), **more}


def images_of_side(side):
    """For models that take one size of image only."""
    return lambda size: {"pixel_values": torch.randn(size.batch, 3, side, side)}
