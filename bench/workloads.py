"""A training step and a generation, the same for every peer."""

import torch

BATCH = 8


def training_inputs(inputs, rows=BATCH):
    batch = {name: tensor.repeat_interleave(rows, 0) for name, tensor in inputs.items()}
    return {name: torch.randn_like(one) if one.is_floating_point() else one for name, one in batch.items()}


def training_step(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)

    @torch.enable_grad()
    def step():
        optimizer.zero_grad()
        model(**inputs)[0].sin().mean().backward()
        optimizer.step()

    return step


def generate(model, inputs, tokens):
    return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
