"""Pipelines of diffusers', and their models."""

import diffusers
import torch
from helpers import check, counts, wrap

import torch_modcache as modcache


def share(fast):
    return modcache.report(fast).compiled_share


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, latent_channels=4).eval()


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks).eval()


def test_decode_of_an_autoencoder():
    fast, latents = wrap(model := autoencoder(), strict=True), torch.randn(1, 4, 8, 8)
    modcache.warmup(fast.decode, latents)
    torch.testing.assert_close(fast.decode(latents).sample, model.decode(latents).sample)
    assert modcache.report(fast).compiled_calls and share(fast) > 0.95
    assert fast.decoder is model.decoder


def test_a_child_that_is_called_directly_is_wrapped_by_itself():
    model = autoencoder()
    check(wrap(model.decoder, strict=True), model.decoder, torch.randn(1, 4, 8, 8))


def test_a_pipeline():
    plain = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
    plain.set_progress_bar_config(disable=True)
    fast = wrap(plain, strict=True)
    for _ in range(3):
        images = [
            one(generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np").images
            for one in (fast, plain)
        ]
        torch.testing.assert_close(*images, atol=1e-4, rtol=1e-4)
    assert isinstance(fast, diffusers.DDPMPipeline) and type(plain.unet) is diffusers.UNet2DModel
    assert modcache.report(fast).compiled_calls >= 11 and share(fast) > 0.9


def test_a_wrapped_pipeline_saves_what_the_plain_one_loads(tmp_path):
    fast = wrap(plain := diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()))
    for name, model in {"saved": plain.unet, "replaced": unet()}.items():
        if model is not plain.unet:
            fast.unet = model
        fast.save_pretrained(tmp_path / name)
        loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / name)
        torch.testing.assert_close(loaded.unet.state_dict(), model.state_dict())


def test_an_int_as_the_timestep_of_a_unet():
    fast, x = wrap(model := unet(), strict=True), torch.randn(1, 3, 8, 8)
    for timestep in range(999, 900, -4):
        torch.testing.assert_close(fast(x, timestep).sample, model(x, timestep).sample, atol=1e-4, rtol=1e-4)
    assert counts(fast)[0] == 2 and modcache.report(fast).compiled_calls == 23


def test_a_pipeline_compiles_the_methods_of_its_modules():
    decoder = diffusers.VQModel(block_out_channels=[8], norm_num_groups=4)
    plain = diffusers.LDMPipeline(decoder.eval(), unet(), diffusers.DDIMScheduler())
    plain.set_progress_bar_config(disable=True)
    modcache.warmup(fast := wrap(plain, strict=True), num_inference_steps=2, output_type="np")
    assert any(part.name.startswith("vqvae.decoder") for part in modcache.report(fast).subgraphs) and share(fast) > 0.9


def test_a_copy_from_another_folder_finds_its_plan(tmp_path):
    model, x = unet(), torch.randn(1, 3, 8, 8)
    for folder, traces in (("here", 1), ("there", 0)):
        model.save_pretrained(tmp_path / folder)
        loaded = diffusers.UNet2DModel.from_pretrained(tmp_path / folder)
        check(fast := wrap(loaded), loaded, x, torch.tensor(3))
        assert counts(fast)[0] == traces
