"""Masks from Segment Anything (SAM), prompted with the peaks of a keyword's relevance map."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from kornia.models.sam import Sam, SamConfig
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from tileseek.errors import ModelError

_INPUT_SIZE = 1024
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_VARIANT_BY_WIDTH = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}
_MAX_POINTS = 4

# Hub checkpoints use the tensor names of `transformers`; kornia uses those of the original SAM release.
_RENAMES = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv1", "mask_downscaling.0"),
    (r"mask_embed\.layer_norm1", "mask_downscaling.1"),
    (r"mask_embed\.conv2", "mask_downscaling.3"),
    (r"mask_embed\.layer_norm2", "mask_downscaling.4"),
    (r"mask_embed\.conv3", "mask_downscaling.6"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"(mlps\.\d|head)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
    (r"layer_norm", "norm"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r".*shared_(image_)?embedding.*", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
)


class Segmenter:
    def __init__(self, model: str, device: torch.device) -> None:
        """`model` is a Hugging Face repository, or a directory that contains `model.safetensors`."""
        try:
            file = Path(model, "model.safetensors")
            tensors = load_file(file if file.is_file() else hf_hub_download(model, file.name))
            tensors = {_rename_tensor(name): tensor for name, tensor in tensors.items()}
            width = tensors["image_encoder.pos_embed"].shape[-1]
            self._sam: Any = Sam.from_config(SamConfig(_VARIANT_BY_WIDTH[width]))
            self._sam.load_state_dict(tensors)
        except Exception as error:  # From the hub's client, its HTTP library, safetensors or torch.
            reason = " ".join(str(error).split())[:300]
            raise ModelError(f"Cannot load {model} as a Segment Anything model: {reason}") from error
        self._sam.to(device).eval()

    def predict_masks(self, pixels: Tensor, maps: Tensor, threshold: float) -> Tensor:
        """Return (keywords, S, S) bool masks for `pixels`, (S, S, 3), and the keywords' relevance `maps`."""
        mean, std = (torch.tensor(values, device=pixels.device) for values in (_MEAN, _STD))
        image = F.interpolate(((pixels - mean) / std).permute(2, 0, 1)[None], _INPUT_SIZE, mode="bilinear")
        embedding = self._sam.image_encoder(image).float()
        with torch.autocast(pixels.device.type, enabled=False):  # Positional encodings need fp32.
            return torch.stack([self._predict_mask(embedding, relevance, threshold) for relevance in maps])

    def _predict_mask(self, embedding: Tensor, relevance: Tensor, threshold: float) -> Tensor:
        """Prompt SAM with each peak of `relevance`, and merge its three masks per prompt greedily.

        Each iteration adds the mask that most increases the IoU with `relevance >= threshold`, weighted by the
        mask's stability score. Merging stops when no mask increases it.
        """
        sam, size, target_mask = self._sam, len(relevance), relevance >= threshold
        points = (_find_peaks(relevance, threshold)[:, None] + 0.5) * _INPUT_SIZE / size
        sparse, dense = sam.prompt_encoder((points, torch.ones_like(points[..., 0])), None, None)
        logits, _ = sam.mask_decoder(embedding, sam.prompt_encoder.get_dense_pe(), sparse, dense, True)
        logits = F.interpolate(F.avg_pool2d(logits, 4), size, mode="bilinear").flatten(0, 1)
        stability, mask = _compute_iou(logits > 1, logits > -1), torch.zeros_like(target_mask)
        for _ in points:
            candidates = mask | (logits > 0)
            gains = (_compute_iou(candidates, target_mask) - _compute_iou(mask, target_mask)) * stability
            if gains.max() <= 0:
                break
            mask = candidates[gains.argmax()]
        return mask if mask.any() else target_mask


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union of boolean masks."""
    return (first & second).sum(dim=(-2, -1)) / (first | second).sum(dim=(-2, -1)).clamp(min=1)


def _find_peaks(relevance: Tensor, threshold: float) -> Tensor:
    """Return the (x, y) of the global maximum, and of the next local maxima that reach `threshold`."""
    radius = len(relevance) // 16
    local_max = F.max_pool2d(relevance[None], 2 * radius + 1, stride=1, padding=radius)[0]
    peak_values, indices = (relevance * (relevance == local_max)).flatten().topk(_MAX_POINTS)
    indices = indices[: max(1, int((peak_values >= threshold).sum()))]
    return torch.stack([indices % len(relevance), indices // len(relevance)], dim=1)


def _rename_tensor(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
