"""The ViT against timm, and against the thesis' parameter count and initialisation."""

import pytest
import torch
from helpers import scrambled
from torch.testing import assert_close

import common
from small_data_ssl import machine


def test_tiny_has_the_published_size():
    assert sum(p.numel() for p in common.ViT("tiny").parameters()) == 5_388_480


@pytest.mark.parametrize("pool", ["cls", "mean"])
@pytest.mark.parametrize(
    ("arch", "width", "depth", "heads", "size", "count"),
    [("micro", 64, 4, 2, 64, 5), ("tiny", 192, 12, 3, 64, 2), ("small", 384, 12, 6, 16, 2)],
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
    images = torch.randn(count, 3, size, size)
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


@pytest.mark.parametrize(("threads", "sizes"), [(1, [3, 3, 1]), (2, [4, 3]), (4, [7])])
def test_a_cpu_takes_a_batch_in_parts_that_grow_with_its_threads(threads, sizes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, gates, seen = torch.randn(7, 100_000), torch.randn(7, 1), []
    y = machine.in_cache_sized_parts(lambda a, b: seen.append(len(a)) or a * b, x, gates)
    assert seen == sizes and torch.equal(y, x * gates)


def test_initialisation_is_the_thesis():
    for name, parameter in common.ViT("tiny").state_dict().items():
        if name.endswith("bias"):
            assert not parameter.any(), name
        elif "norm" in name:
            assert (parameter == 1).all(), name
        else:
            assert float(parameter.std()) == pytest.approx(0.02, rel=0.15), name


def test_a_smaller_image_gets_bicubic_positions_and_the_same_cls():
    large, small = scrambled(common.ViT("micro", 64)), common.ViT("micro", 32)
    weights = large.state_dict()
    cls, patches = weights["pos_embed"][0].split([1, 64])
    square = patches.view(8, 8, 64).permute(2, 0, 1)[None]
    square = torch.nn.functional.interpolate(square, (4, 4), mode="bicubic")[0].permute(1, 2, 0)
    small.load_state_dict(weights | {"pos_embed": torch.cat([cls, square.reshape(16, 64)])[None]})
    images = torch.randn(2, 3, 32, 32)
    assert_close(large(images), small(images))


def test_sincos_positions_equal_lightlys_and_are_frozen():
    utils = pytest.importorskip("lightly.models.utils")
    positions = common.ViT("tiny", sincos=True).pos_embed
    theirs = utils.get_2d_sine_cosine_positional_embedding(192, 8, cls_token=True)
    assert_close(positions[0], torch.as_tensor(theirs).float())
    assert not positions.requires_grad


def test_drop_path_drops_whole_images_in_training_only():
    blocks, x = common.Blocks(8, 5, 1, drop_path=0.2), torch.randn(1, 2, 8).expand(300, 2, 8)
    gates = blocks.gates(4000, x.device).flatten(2)
    dropped = (gates == 0).float().mean(dim=(0, 2))
    assert dropped.tolist() == pytest.approx([0, 0.05, 0.1, 0.15, 0.2], abs=0.015)
    assert gates[:, -1].unique().tolist() == [0, 1.25]
    assert torch.equal(blocks[0](x, None, torch.zeros(300, 2, 1, 1)), x)
    assert blocks(x).std(dim=0).min() > 0.01 and blocks.eval()(x).std(dim=0).max() < 1e-5


def test_only_micro_starts_from_xavier_unasked():
    assert [arch for arch in common.VITS if common.ViT(arch, 16).xavier] == ["micro"]
    weight = common.ViT("micro").blocks[0].mlp.fc1.weight.detach()
    assert float(weight.std()) == pytest.approx((2 / (64 + 256)) ** 0.5, rel=0.03)


def test_an_oblong_input_gets_the_positions_of_its_own_grid():
    vit, seen = common.ViT("micro", 32, cls_token=False, pool="mean"), []
    vit.blocks.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    vit(torch.zeros(1, 3, 16, 64))
    square = vit.pos_embed.view(1, 4, 4, 64).permute(0, 3, 1, 2)
    expected = torch.nn.functional.interpolate(square, (2, 8), mode="bicubic")
    torch.testing.assert_close(seen[0].view(1, 2, 8, 64), expected.permute(0, 2, 3, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["trace", "export"])
def test_the_vit_is_traced_with_a_free_batch_size(how):
    vit, (two, five) = common.ViT("micro", 16).eval(), torch.randn(7, 3, 16, 16).split([2, 5])
    if how == "trace":
        frozen = torch.jit.trace(vit, two)
    else:
        free = ({0: torch.export.Dim("batch")},)
        frozen = torch.export.export(vit, (two,), dynamic_shapes=free).module()
    torch.testing.assert_close(frozen(five), vit(five))
