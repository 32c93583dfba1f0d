"""Models from transformers that take both images and text."""

import torch

from catalogue.architecture import (
    DECODER,
    ENCODER,
    PATCHES,
    from_transformers,
    images_of_side,
    padded_on_the_left,
    padded_on_the_right,
    words,
)

IMAGE, VIDEO, VISION_START, VISION_END = 3, 4, 5, 6
TWO_TOWERS = {"text_config": ENCODER, "vision_config": PATCHES, "projection_dim": 16}
LLAVA = {
    "text_config": {"model_type": "llama", **DECODER},
    "vision_config": {"model_type": "clip_vision_model", **PATCHES},
    "image_token_index": IMAGE,
    "image_seq_length": 16,
}
PALIGEMMA = {
    "text_config": {"model_type": "gemma", **DECODER},
    "vision_config": {"model_type": "siglip_vision_model", **PATCHES, "projection_dim": 32, "vision_use_head": False},
    "image_token_index": IMAGE,
    "projection_dim": 32,
    "hidden_size": 32,
}
QWEN2_VL = {
    "text_config": {**DECODER, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "mlp_ratio": 2, "patch_size": 4},
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
BLIP = {**TWO_TOWERS, "text_config": {**ENCODER, "encoder_hidden_size": 32, "sep_token_id": 2}}
pictures = images_of_side(32)


def captioned(size):
    return padded_on_the_right(size) | pictures(size)


def with_opening_words(size):
    return {"input_ids": words(size.batch, size.length)} | pictures(size)


def question_about(size, image_tokens):
    """The image's tokens come after the padding and a first word."""
    text, image = padded_on_the_left(size), torch.tensor(image_tokens).expand(size.batch, -1)
    inserted = {"input_ids": image, "attention_mask": torch.ones_like(image)}
    return {name: torch.cat([text[name][:, :3], inserted[name], text[name][:, 3:]], 1) for name in text}


def question_and_picture(size):
    return question_about(size, [IMAGE] * 16) | pictures(size)


def prefix_and_picture(size):
    inputs = question_and_picture(size)
    return inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}


def question_and_patches(size):
    side = 2 * size.scale  # each token stands for 2 x 2 patches
    inputs = question_about(size, [VISION_START, *[IMAGE] * size.scale**2, VISION_END])
    return inputs | {
        "pixel_values": torch.randn(size.batch * side * side, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, side, side]] * size.batch),
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).int(),
    }


ALL = [
    from_transformers("CLIP", "CLIPModel", TWO_TOWERS, captioned),
    from_transformers("CLIP text features", "CLIPModel", TWO_TOWERS, padded_on_the_right, method="get_text_features"),
    from_transformers("SigLIP", "SiglipModel", TWO_TOWERS, captioned),
    from_transformers("BLIP", "BlipForConditionalGeneration", BLIP, captioned, with_opening_words),
    from_transformers("LLaVA", "LlavaForConditionalGeneration", LLAVA, question_and_picture, question_and_picture),
    from_transformers(
        "PaliGemma", "PaliGemmaForConditionalGeneration", PALIGEMMA, prefix_and_picture, prefix_and_picture
    ),
    from_transformers(
        "Qwen2-VL", "Qwen2VLForConditionalGeneration", QWEN2_VL, question_and_patches, question_and_patches
    ),
]
