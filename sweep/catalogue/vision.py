"""Image classifiers, detectors and segmenters from transformers."""

import torch

from catalogue.architecture import LAYERS, PATCHES, TWO_STACKS, from_transformers, images

RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
resized_patches = images(8, interpolate_pos_encoding=True)


def clips(size):
    return {"pixel_values": torch.randn(size.batch, 4, 3, 32, 32)}


def images_with_points(size):
    return {
        "pixel_values": torch.randn(size.batch, 3, 32, 32),
        "input_points": torch.rand(size.batch, 2, size.scale, 2),
    }


CLASSIFIERS = [
    from_transformers("ViT", "ViTForImageClassification", PATCHES, resized_patches),
    from_transformers("DeiT", "DeiTForImageClassificationWithTeacher", PATCHES, resized_patches),
    from_transformers("BEiT", "BeitModel", PATCHES | {"use_relative_position_bias": True}, resized_patches),
    from_transformers("DINOv2", "Dinov2Model", PATCHES, images(8)),
    from_transformers("Swin", "SwinForImageClassification", SWIN, images(12)),
    from_transformers("Swin V2", "Swinv2Model", SWIN, images(12)),
    from_transformers("ResNet", "ResNetForImageClassification", RESNET, images(8)),
    from_transformers("RegNet", "RegNetModel", RESNET | {"groups_width": 8}, images(8)),
    from_transformers(
        "ConvNeXt",
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
        images(8),
    ),
    # With ReLU6 and random weights, eager's own gradients differ between memory formats by more than the tolerance.
    from_transformers(
        "MobileNetV2", "MobileNetV2ForImageClassification", {"depth_multiplier": 0.25, "hidden_act": "silu"}, images(32)
    ),
    from_transformers(
        "EfficientNet",
        "EfficientNetModel",
        {
            "width_coefficient": 1.0,
            "depth_coefficient": 1.0,
            "kernel_sizes": [3, 5],
            "in_channels": [32, 16],
            "out_channels": [16, 24],
            "strides": [1, 2],
            "num_block_repeats": [1, 2],
            "expand_ratios": [1, 6],
            "hidden_dim": 1280,
        },
        images(8),
    ),
    from_transformers("VideoMAE", "VideoMAEForVideoClassification", PATCHES | {"num_frames": 4}, clips),
]

DENSE_PREDICTORS = [
    from_transformers(
        "DETR",
        "DetrForObjectDetection",
        {
            **TWO_STACKS,
            "num_queries": 6,
            "backbone_config": {"model_type": "resnet", **RESNET, "out_features": ["stage2"]},
        },
        images(8),
    ),
    from_transformers(
        "RT-DETR",
        "RTDetrForObjectDetection",
        {
            **TWO_STACKS,
            "num_queries": 6,
            # With the default the activations vanish, and rounding would decide which queries score highest.
            "initializer_range": 0.2,
            "encoder_hidden_dim": 32,
            "encoder_in_channels": [16, 24, 32],
            "decoder_in_channels": [32, 32, 32],
            "backbone_config": {
                "model_type": "rt_detr_resnet",
                "embedding_size": 8,
                "hidden_sizes": [8, 16, 24, 32],
                "depths": [1, 1, 1, 1],
                "out_indices": [2, 3, 4],
            },
        },
        images(32),
    ),
    from_transformers(
        "YOLOS", "YolosForObjectDetection", PATCHES | {"image_size": [32, 32], "num_detection_tokens": 6}, images(8)
    ),
    from_transformers(
        "SegFormer",
        "SegformerForSemanticSegmentation",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [16, 32],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [2, 4],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 16,
        },
        images(8),
    ),
    from_transformers(
        "Depth Anything",
        "DepthAnythingForDepthEstimation",
        {
            "backbone_config": {
                "model_type": "dinov2",
                **PATCHES,
                "out_indices": [1, 2],
                "reshape_hidden_states": False,
            },
            "patch_size": 8,
            "reassemble_hidden_size": 32,
            "reassemble_factors": [2, 1],
            "neck_hidden_sizes": [8, 16],
            "fusion_hidden_size": 16,
            "head_hidden_size": 8,
        },
        images(8),
    ),
    from_transformers(
        "SAM",
        "SamModel",
        {
            "vision_config": {
                **PATCHES,
                "output_channels": 32,
                "mlp_dim": 48,
                "window_size": 3,
                "global_attn_indexes": [1],
                "num_pos_feats": 16,
            },
            "prompt_encoder_config": {"hidden_size": 32, "image_size": 32, "patch_size": 8},
            "mask_decoder_config": {**LAYERS, "mlp_dim": 48, "iou_head_hidden_dim": 16},
        },
        images_with_points,
    ),
]
