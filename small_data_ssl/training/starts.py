"""A start for a ViT's attention, for frugal.py's --mimetic. It showed no clear gain there.

Trockman and Kolter 2023, "Mimetic Initialization of Self-Attention Layers".
"""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def mimic_attention(encoder: Any) -> None:
    """In a trained ViT, W_q^T W_k has a strong positive diagonal, and W_proj W_v a negative one.

    So a token attends to itself and to those like it, and what they share is subtracted from it.
    """
    width, head_width = encoder.width, encoder.width // encoder.heads

    def factors(noise: float, identity: float, rank: int) -> tuple[Tensor, Tensor]:
        """A and B, each (rank, D), with A^T B as near as can be to a noisy multiple of I."""
        target = noise * torch.randn(width, width) / width**0.5 + identity * torch.eye(width)
        u, s, vh = torch.linalg.svd(target)
        return (s.sqrt() * u).T[:rank], (s.sqrt()[:, None] * vh)[:rank]

    for attention in (block.attn for block in encoder.blocks):
        heads = [factors(noise=0.7, identity=0.7, rank=head_width) for _ in range(encoder.heads)]
        queries, keys = zip(*heads, strict=True)
        projection, values = factors(noise=0.4, identity=-0.4, rank=width)
        attention.qkv.weight.copy_(torch.cat([*queries, *keys, values]))
        attention.proj.weight.copy_(projection.T)
