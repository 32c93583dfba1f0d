"""Thirty seconds of speech, and CTranslate2 as a peer in transcribing them."""

import io
import subprocess

import ctranslate2
import scipy.io.wavfile
import scipy.signal
import torch
import transformers
from deployed import paragraphs

WHISPER = "openai/whisper-tiny"
TOKENS = 80  # about as many as the speech has. Both sides make just these, so that neither gains by stopping early.


def thirty_seconds():
    """As Whisper's features. The voice is eSpeak NG's."""
    text = " ".join(paragraphs()[20:24])
    sound = subprocess.run(["espeak-ng", "--stdout", "-s", "150"], input=text.encode(), capture_output=True, check=True)
    rate, samples = scipy.io.wavfile.read(io.BytesIO(sound.stdout))
    resampled = scipy.signal.resample_poly(samples[: 30 * rate] / 32768, 16000, rate)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extractor(resampled, sampling_rate=16000, return_tensors="pt").input_features


def transcriber(features, folder):
    ctranslate2.converters.TransformersConverter(WHISPER).convert(str(folder), quantization="int8", force=True)
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=torch.get_num_threads())
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    end = transformers.AutoTokenizer.from_pretrained(WHISPER).eos_token_id

    def transcribe():
        stored = ctranslate2.StorageView.from_array(features.numpy())
        # It makes half of max_length at most.
        (result,) = model.generate(stored, [prompt], beam_size=1, max_length=2 * TOKENS, suppress_tokens=[-1, end])
        assert len(result.sequences_ids[0]) == TOKENS
        return result.sequences_ids[0]

    return transcribe
