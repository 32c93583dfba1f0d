"""Speech and sound models from transformers."""

import torch

from catalogue.architecture import (
    ENCODER,
    LAYERS,
    SPECIAL_TOKENS,
    TWO_STACKS,
    VOCABULARY,
    from_transformers,
    with_target,
)

WAVE = {
    **ENCODER,
    "conv_dim": [16, 16],
    "conv_stride": [4, 2],
    "conv_kernel": [8, 3],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}
WHISPER = {
    **TWO_STACKS,
    **SPECIAL_TOKENS,
    "vocab_size": VOCABULARY,
    "num_mel_bins": 16,
    "max_source_positions": 20,
    "max_target_positions": 32,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
}
ENCODEC = {
    "hidden_size": 16,
    "num_filters": 4,
    "upsampling_ratios": [4, 2],
    "num_lstm_layers": 1,
    "codebook_size": 16,
    "sampling_rate": 800,
    "target_bandwidths": [2.0],
}


def waves(size):
    return {"input_values": torch.randn(size.batch, 24 * size.length)}


def mono_waves(size):
    return {"input_values": torch.randn(size.batch, 1, 24 * size.length)}


def log_mels(size):
    return {"input_features": torch.randn(size.batch, 16, 40)}


def spectrograms(size):
    return {"input_values": torch.randn(size.batch, 48, 32)}


ALL = [
    from_transformers("Whisper", "WhisperForConditionalGeneration", WHISPER, with_target(log_mels), log_mels),
    from_transformers("wav2vec 2.0", "Wav2Vec2ForCTC", WAVE, waves),
    from_transformers("HuBERT", "HubertModel", WAVE, waves),
    from_transformers("WavLM", "WavLMModel", WAVE, waves),
    from_transformers(
        "AST", "ASTForAudioClassification", LAYERS | {"max_length": 48, "num_mel_bins": 32}, spectrograms
    ),
    from_transformers("EnCodec", "EncodecModel", ENCODEC, mono_waves),
]
