"""Denoisers and autoencoders from diffusers."""

import diffusers
import torch

from catalogue.architecture import Architecture

BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
UNET = {
    **BLOCKS,
    "in_channels": 4,
    "out_channels": 4,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
CONDITIONED = {**BLOCKS, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 24}
CONDITIONAL_UNET = {**CONDITIONED, "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "attention_head_dim": 4}
CONTROLNET = {**CONDITIONED, "attention_head_dim": 4, "conditioning_embedding_out_channels": (8, 16)}
AUTOENCODER = {
    **BLOCKS,
    "latent_channels": 4,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
JOINT = {**TRANSFORMER, "joint_attention_dim": 24, "pooled_projection_dim": 12}
SD3 = {**JOINT, "sample_size": 16, "out_channels": 4, "caption_projection_dim": 32, "pos_embed_max_size": 12}
FLUX = {**JOINT, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}


def from_diffusers(name, class_name, settings, inputs, method="__call__"):
    return Architecture(name, lambda: getattr(diffusers, class_name)(**settings), inputs, method=method)


def latents(size, channels=4):
    return torch.randn(size.batch, channels, 4 * size.scale, 4 * size.scale)


def timesteps(size):
    return torch.randint(1000, (size.batch,))


def prompts(size):
    return torch.randn(size.batch, size.length, 24)


def with_int_timestep(size):
    """Another one on each call, as in a sampling loop."""
    return latents(size), int(torch.randint(2, 1000, ()))


def with_prompt(size):
    return latents(size), timesteps(size), prompts(size)


def with_control_image(size):
    return *with_prompt(size), torch.randn(size.batch, 3, 8 * size.scale, 8 * size.scale)


def with_class(size):
    return latents(size), timesteps(size), torch.randint(1000, (size.batch,))


def joint_inputs(size):
    return {
        "hidden_states": latents(size),
        "encoder_hidden_states": prompts(size),
        "pooled_projections": torch.randn(size.batch, 12),
        "timestep": timesteps(size),
    }


def flux_inputs(size):
    side = torch.arange(2.0 * size.scale)
    return joint_inputs(size) | {
        "hidden_states": torch.randn(size.batch, len(side) ** 2, 4),
        "timestep": torch.rand(size.batch),
        "img_ids": torch.cartesian_prod(torch.zeros(1), side, side),
        "txt_ids": torch.zeros(size.length, 3),
    }


ALL = [
    from_diffusers("UNet2D", "UNet2DModel", UNET, lambda size: (latents(size), timesteps(size))),
    from_diffusers("UNet2D with an int timestep", "UNet2DModel", UNET, with_int_timestep),
    from_diffusers("conditional UNet", "UNet2DConditionModel", CONDITIONAL_UNET, with_prompt),
    from_diffusers("ControlNet", "ControlNetModel", CONTROLNET, with_control_image),
    from_diffusers("VAE", "AutoencoderKL", AUTOENCODER, lambda size: (latents(size, 3),)),
    from_diffusers("VAE decode", "AutoencoderKL", AUTOENCODER, lambda size: (latents(size),), method="decode"),
    from_diffusers("VQ-VAE", "VQModel", AUTOENCODER, lambda size: (latents(size, 3),)),
    from_diffusers("DiT", "DiTTransformer2DModel", TRANSFORMER | {"sample_size": 8}, with_class),
    from_diffusers("Stable Diffusion 3", "SD3Transformer2DModel", SD3, joint_inputs),
    from_diffusers("FLUX", "FluxTransformer2DModel", FLUX, flux_inputs),
]
