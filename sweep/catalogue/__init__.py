"""The architectures of the sweep. Each is built from a tiny config, and nothing is downloaded."""

from catalogue import audio, decoders, diffusion, multimodal, text, torch_nn, vision

FAMILIES = {
    "text encoder": text.ENCODERS,
    "encoder-decoder": text.ENCODER_DECODERS,
    "decoder": decoders.DENSE,
    "mixture of experts": decoders.MIXTURES,
    "state space or hybrid": decoders.RECURRENT,
    "vision": vision.CLASSIFIERS,
    "detection or segmentation": vision.DENSE_PREDICTORS,
    "audio": audio.ALL,
    "vision and language": multimodal.ALL,
    "diffusers": diffusion.ALL,
    "torch.nn": torch_nn.ALL,
}
ARCHITECTURES = {one.name: one for members in FAMILIES.values() for one in members}
FAMILY_OF = {one.name: family for family, members in FAMILIES.items() for one in members}
