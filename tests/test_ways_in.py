"""Methods other than forward, functions and pipelines."""

import copy
import pickle

import diffusers
import lightning
import pytest
import torch
import transformers
from helpers import Block, check, compiled_call, counts, mlp, wrap
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)
GAIN = 2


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


def test_text_features_of_clip():
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, **layers}
    config = transformers.CLIPConfig(text_config=text, vision_config={"image_size": 32, **layers}, projection_dim=8)
    fast, ids = wrap(model := transformers.CLIPModel(config).eval()), torch.randint(50, (2, 7))
    for _ in range(3):
        torch.testing.assert_close(fast.get_text_features(ids), model.get_text_features(ids))
    assert modcache.report(fast).compiled_calls and share(fast) > 0.95


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Block(), Block()).train()

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore::FutureWarning")
@torch.enable_grad()
def test_training_step_of_lightning():
    fast = wrap(copy.deepcopy(plain := Regression()), strict=True)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    for model in (plain, fast):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(X.repeat(2, 1), batch_size=2))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert modcache.report(fast).compiled_calls >= 7


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = nn.Parameter(torch.randn(50, 8)), 0

    def score(self, x):
        return (x @ self.table.T).softmax(1)

    def count(self):
        self.calls += 1
        return self.calls


def test_a_method_that_does_its_own_arithmetic_is_traced_whole():
    fast = wrap(model := Scorer(), strict=True)
    modcache.warmup(fast.score, X)
    torch.testing.assert_close(fast.score(X), model.score(X))
    assert modcache.report(fast).compiled_calls == 1 and share(fast) == 1


def test_a_method_that_computes_nothing_is_left_alone():
    fast = wrap(model := Scorer(), strict=True)
    assert [fast.count() for _ in range(9)] == list(range(1, 10)) and model.calls == 9
    assert counts(fast) == (0, 0) and fast.count.__name__ == "count"


def test_a_child_that_is_called_directly_is_wrapped_by_itself():
    model = autoencoder()
    check(wrap(model.decoder, strict=True), model.decoder, torch.randn(1, 4, 8, 8))


def scaled_sine(x, *, offset=0):
    """Its docstring."""
    return x.sin() * GAIN + offset


def test_a_function(monkeypatch):
    check(fast := wrap(scaled_sine, strict=True), scaled_sine, X, offset=1)
    monkeypatch.setitem(globals(), "GAIN", 3)
    check(fast, scaled_sine, X, offset=1)
    assert (fast.__name__, fast.__doc__) == ("scaled_sine", "Its docstring.")
    check(pickle.loads(pickle.dumps(fast)), scaled_sine, X)


@torch.enable_grad()
def test_a_decorator_on_a_function_that_uses_a_model():
    model = mlp()

    @modcache.wrap(backend="eager", strict=True)
    def loss(x, target):
        return (model(x) - target).square().mean()

    for _ in range(3):
        gradients = [torch.autograd.grad(run(X, X[:, :4]), model.parameters()) for run in (loss, loss.__wrapped__)]
        torch.testing.assert_close(*gradients)
        model[0].weight.data += 0.1
    assert modcache.report(loss).compiled_calls == 2


def test_a_decorator_on_a_method_keeps_its_objects_apart():
    class Service:
        def __init__(self):
            self.model = mlp()

        @modcache.wrap(backend="eager", strict=True)
        def predict(self, x):
            return self.model(x).softmax(1)

    services = [Service(), Service()]
    for service in services * 3:
        torch.testing.assert_close(service.predict(X), service.model(X).softmax(1))
    assert modcache.report(Service.predict).compiled_calls >= 3


@pytest.mark.native
def test_a_bare_decorator():
    @modcache.wrap
    def normalized(x):
        return x / x.norm(dim=1, keepdim=True)

    modcache.warmup(normalized, X)
    torch.testing.assert_close(compiled_call(normalized, X), nn.functional.normalize(X))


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
    wrap(plain := diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())).save_pretrained(tmp_path / "saved")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.unet.state_dict(), plain.unet.state_dict())


def test_an_int_as_the_timestep_of_a_unet():
    fast, x = wrap(model := unet(), strict=True), torch.randn(1, 3, 8, 8)
    for timestep in range(999, 900, -4):
        torch.testing.assert_close(fast(x, timestep).sample, model(x, timestep).sample, atol=1e-4, rtol=1e-4)
    assert counts(fast)[0] == 2 and modcache.report(fast).compiled_calls == 23


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.net = nn.Parameter(torch.eye(8)), nn.Linear(8, 1)
        self.optimizer = torch.optim.Adam(self.parameters())

    def forward(self, x):
        return self.net(x)

    def fit(self, x):
        self.optimizer.zero_grad()
        self.predict(x).square().sum().backward()
        self.optimizer.step()
        return self

    def predict(self, x):
        return self(x @ self.weight)

    def stream(self, x):
        while (shift := (yield self.net(x))) is not None:
            x = x + shift
        return "done"

    def drive(self, step):
        return step()


@torch.enable_grad()
def test_a_method_that_steps_an_optimizer_and_returns_self():
    fast = wrap(copy.deepcopy(plain := Learner()))
    for _ in range(6):
        assert fast.fit(X) is fast and plain.fit(X) is plain
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def test_a_method_calls_the_forward_that_was_set_on_the_wrapper():
    modcache.warmup((fast := wrap(model := Learner())).predict, X)
    forward = fast.forward
    fast.forward = lambda x: forward(x) + 100
    for _ in range(3):
        torch.testing.assert_close(fast.predict(X), model.predict(X) + 100)


def test_a_method_inside_one_that_only_drives_it():
    fast = wrap(model := Learner())
    for _ in range(5):
        torch.testing.assert_close(fast.drive(lambda: fast.predict(X)), model.predict(X))
    assert share(fast) == 1


def test_a_generator_method():
    fast = wrap(model := Learner())
    streams = fast.stream(X), model.stream(X)
    for shift in (None, 1, 2, 3):
        torch.testing.assert_close(*(stream.send(shift) for stream in streams))
    with pytest.raises(StopIteration, match="done"):
        next(streams[0])
    assert modcache.report(fast).compiled_calls == 3
    with pytest.raises(TypeError, match="generator"):
        wrap(model.stream)


def test_a_pipeline_compiles_the_methods_of_its_modules():
    decoder = diffusers.VQModel(block_out_channels=[8], norm_num_groups=4)
    plain = diffusers.LDMPipeline(decoder.eval(), unet(), diffusers.DDIMScheduler())
    plain.set_progress_bar_config(disable=True)
    modcache.warmup(fast := wrap(plain, strict=True), num_inference_steps=2, output_type="np")
    assert any(part.name.startswith("vqvae.decoder") for part in modcache.report(fast).subgraphs) and share(fast) > 0.9
