"""The ViT against timm, and against the thesis' parameter count and initialisation."""

import pytest
import torch
from torch.testing import assert_close

import common


def scrambled(vit):
    """Fresh biases are 0 and fresh attention is nearly uniform, which would hide mistakes."""
    with torch.no_grad():
        for parameter in vit.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return vit


def test_tiny_has_the_published_size():
    assert sum(p.numel() for p in common.ViT("tiny").parameters()) == 5_388_480


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize(
    ("arch", "width", "depth", "heads", "size", "count"),
    [("micro", 64, 4, 2, 64, 90), ("tiny", 192, 12, 3, 64, 2), ("small", 384, 12, 6, 16, 2)],
)
def test_features_and_gradients_equal_timm(arch, width, depth, heads, size, count, pool):
    timm = pytest.importorskip("timm.models.vision_transformer")
    ours = scrambled(common.ViT(arch, size, pool))
    theirs = timm.VisionTransformer(
        **{"img_size": size, "patch_size": 8, "embed_dim": width, "depth": depth},
        **{"num_heads": heads, "num_classes": 0, "fc_norm": False},
        global_pool={"cls": "token", "mean": "avg"}[pool],
    )
    theirs.load_state_dict(ours.state_dict(), strict=True)
    images = torch.randn(count, 3, size, size)  # micro's 90 are more than a CPU takes at once
    direction = torch.randn(count, width) / count
    outputs = ours(images), theirs(images)
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for output in outputs:
        output.backward(direction)
    gradients = [{name: p.grad for name, p in vit.named_parameters()} for vit in (ours, theirs)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_cpus_bf16_attention_agrees_with_the_fused_kernel():
    attention, x = common.Attention(64, 2), 3 * torch.randn(2, 9, 64)
    with torch.autocast("cpu", torch.bfloat16):
        ours = attention(x)
    assert ours.dtype == torch.bfloat16
    assert_close(ours.float(), attention(x), atol=0.04, rtol=0)


def test_initialisation_is_the_thesis():
    for name, parameter in common.ViT("tiny").state_dict().items():
        if name.endswith("bias"):
            assert not parameter.any(), name
        elif "norm" in name:
            assert (parameter == 1).all(), name
        else:
            assert float(parameter.std()) == pytest.approx(0.02, rel=0.15), name
