"""A training step and a generation, the same for every peer."""

import functools

import torch
from figures import MODELS, device

BATCH = 8
TRAINED = ["MiniLM, 16 x 128", "ResNet-50, 8", "LoRA on SmolLM2-135M, 4 x 128"]
SGD, ADAMW = functools.partial(torch.optim.SGD, lr=1e-5), functools.partial(torch.optim.AdamW, lr=1e-6, fused=True)


def training_inputs(inputs, rows=BATCH):
    batch = {name: tensor.repeat_interleave(rows, 0) for name, tensor in inputs.items()}
    return {name: torch.randn_like(one) if one.is_floating_point() else one for name, one in batch.items()}


def model_to_train(name):
    """One of TRAINED, with its inputs."""
    import deployed
    import peft
    import transformers
    from language_models import real_text

    if name in deployed.ALL:
        model, inputs = deployed.model_of(name).requires_grad_(), deployed.batch_of(name, 0)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS["SmolLM2-135M"][0], dtype=torch.float32)
        model.config.use_cache, ids = False, real_text(4, 128)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
        model, inputs = peft.get_peft_model(model, adapters), {"input_ids": ids, "labels": ids}
    return model.to(device()).train(), {key: one.to(device()) for key, one in inputs.items()}


def loss_of(model, inputs):
    first = model(**inputs)[0]
    return first if "labels" in inputs else first.sin().mean()


def training_step(model, inputs, make_optimizer=SGD):
    optimizer = make_optimizer([weight for weight in model.parameters() if weight.requires_grad])

    @torch.enable_grad()
    def step():
        optimizer.zero_grad()
        loss_of(model, inputs).backward()
        optimizer.step()

    return step


def generate(model, inputs, tokens):
    return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
