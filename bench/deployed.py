"""The workloads that precisions are compared on, with real text and real photographs as their inputs."""

import functools
from pydoc_data.topics import topics

import diffusers
import skimage.data
import torch
import transformers
from torch.nn import functional

from torch_modcache.demo.examples import load_example

TEXT = {
    "MiniLM, 16 x 128": ("sentence-transformers/all-MiniLM-L6-v2", 16, 128),
    "BERT-base, 1 x 384": ("google-bert/bert-base-uncased", 1, 384),
}
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry", "retina")
# Only their speed in float32 is measured, so their weights are random.
UNET, EXPERTS, DETECTOR = "UNet, 64 x 64", "Mixtral with 8 experts, 1 x 128", "DETR, 384 x 384"
FROM_CONFIGS = {
    "ConvNeXt-tiny, 1": lambda: transformers.ConvNextForImageClassification(
        transformers.ConvNextConfig(num_labels=1000)
    ),
    "MobileNetV2, 1": lambda: transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000)
    ),
    UNET: lambda: diffusers.UNet2DModel(64, block_out_channels=(64, 128, 128, 256), layers_per_block=1),
    EXPERTS: lambda: transformers.MixtralModel(
        transformers.MixtralConfig(
            vocab_size=8000,
            hidden_size=512,
            intermediate_size=1024,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
            use_cache=False,
        )
    ),
    DETECTOR: lambda: transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    ),
}
LOWERED = [*TEXT, "ResNet-50, 8"]
ALL = [*LOWERED, *FROM_CONFIGS]


@functools.cache
def paragraphs():
    """From Python's own language reference."""
    found = (" ".join(paragraph.split()) for topic in sorted(topics) for paragraph in topics[topic].split("\n\n"))
    return list(dict.fromkeys(paragraph for paragraph in found if len(paragraph) > 200 and paragraph[0].isalpha()))


def text_batch(name, number):
    repository, batch, length = TEXT[name]
    texts = paragraphs()[16 * number :][:16]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    encoded = tokenizer(
        texts if batch > 1 else [" ".join(texts)],
        padding="max_length",
        truncation=True,
        max_length=length,
        return_tensors="pt",
    )
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def image_batch(batch, number, size=224):
    """Random crops, scaled as for ImageNet."""
    generator, crops = torch.Generator().manual_seed(number), []
    for position in range(batch * number, batch * (number + 1)):
        image = (
            torch.from_numpy(getattr(skimage.data, PHOTOGRAPHS[position % len(PHOTOGRAPHS)])()).permute(2, 0, 1) / 255
        )
        side = min(image.shape[1:]) * 3 // 4
        top, left = (int(torch.randint(length - side, (), generator=generator)) for length in image.shape[1:])
        crops.append(
            functional.interpolate(
                image[None, :, top : top + side, left : left + side], size, mode="bilinear", antialias=True
            )
        )
    mean, deviation = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return {"pixel_values": ((torch.cat(crops) - mean) / deviation).contiguous()}


def batch_of(name, number):
    if name == UNET:
        return {"sample": image_batch(1, number, 64)["pixel_values"], "timestep": torch.tensor([500.0])}
    if name == EXPERTS:
        ids = torch.randint(8000, (1, 128), generator=torch.Generator().manual_seed(number))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == DETECTOR:
        return image_batch(1, number, 384)
    return text_batch(name, number) if name in TEXT else image_batch(int(name.rpartition(" ")[2]), number)


def model_of(name):
    if name not in FROM_CONFIGS:
        return load_example(TEXT[name][0] if name in TEXT else "microsoft/resnet-50")[0]
    torch.manual_seed(0)
    model = FROM_CONFIGS[name]()
    if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1  # so that one call sets its statistics, without which the activations would vanish
        with torch.no_grad():
            model.train()(**image_batch(4, 0))
    return model.eval()
