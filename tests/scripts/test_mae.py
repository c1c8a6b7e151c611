"""mae.py against the paper's own order of operations and lightly, and the usual mistakes."""

import math

import pytest
import torch
from helpers import assert_only_matrices_decay, assert_same_loss, record_steps, repaint, scrambled

import common
import mae


def small(**settings):
    cfg = mae.Config(arch="micro", image_size=32, decoder_width=32, decoder_depth=2, **settings)
    model = scrambled(mae.Model(cfg))
    return model, model.views(torch.rand(3, 3, 32, 32))


def literal_loss(model, view, visible, normalize):
    """One image at a time, with the decoder's tokens in the image's order."""
    encoder, decoder, errors = model.encoder, model.decoder, []
    for image, seen in zip(view, visible.tolist(), strict=True):
        x = encoder.patch_embed.proj(image).flatten(1).T + encoder.pos_embed[0, 1:]
        x = torch.cat([encoder.cls_token[0] + encoder.pos_embed[0, :1], x[seen]])
        cls, *tokens = decoder.embed(encoder.norm(encoder.blocks(x[None])))[0]
        slots = [
            tokens[seen.index(i)] if i in seen else decoder.mask_token[0, 0] for i in range(16)
        ]
        x = torch.cat([cls[None], torch.stack(slots) + decoder.positions])
        predictions = decoder.to_pixels(decoder.norm(decoder.blocks(x[None])))[0, 1:]
        for i in set(range(16)) - set(seen):
            top, left = 8 * (i // 4), 8 * (i % 4)
            patch = image[:, top : top + 8, left : left + 8].flatten()
            if normalize:
                patch = patch - patch.mean()
                patch = patch / (patch.square().sum() / 191 + 1e-6).sqrt()
            errors.append((predictions[i] - patch).square().mean())
    return sum(errors) / len(errors)


@pytest.mark.parametrize("settings", [{}, {"normalize_targets": False, "mask_ratio": 0.5}])
def test_model_equals_the_literal_form(settings):
    model, (view, visible, hidden) = small(**settings)
    expected = literal_loss(model, view, visible, normalize=not settings)
    assert_same_loss(model(view, visible, hidden), expected, model.parameters())


def test_loss_equals_lightlys():
    utils = pytest.importorskip("lightly.models.utils")
    images, predictions = torch.rand(2, 3, 32, 32), torch.randn(2, 16, 192, requires_grad=True)
    channels_last = predictions.unflatten(2, (3, 64)).mT.flatten(2)  # as lightly orders a patch
    targets = utils.normalize_mean_var(utils.patchify(images, 8))
    ours = mae.reconstruction_loss(predictions, common.patchify(images, 8), True)
    assert_same_loss(ours, torch.nn.functional.mse_loss(channels_last, targets), [predictions])


def test_the_encoder_sees_only_the_visible_patches():
    model, (view, visible, hidden) = small()
    outputs = []
    model.encoder.norm.register_forward_hook(lambda _, __, tokens: outputs.append(tokens))
    for changed in (view, repaint(view, hidden), repaint(view, visible[:, :1])):
        model(changed, visible, hidden)
    assert outputs[0].shape == (3, 1 + 4, 64)
    assert torch.equal(outputs[0], outputs[1]) and not torch.allclose(outputs[0], outputs[2])


def test_each_image_shows_its_own_16_of_64_patches():
    _, visible, hidden = mae.Model(mae.Config(arch="micro")).views(torch.rand(1000, 3, 8, 8))
    assert visible.shape == (1000, 16) and len(visible.unique(dim=0)) == 1000
    assert (torch.cat([visible, hidden], dim=1).sort().values == torch.arange(64)).all()
    assert (visible.flatten().bincount() - 250).abs().max() < 55  # 4 sigma


@pytest.mark.parametrize("ratio", [0, 0.99])
def test_a_mask_that_hides_all_or_nothing_is_refused(ratio):
    with pytest.raises(common.InputError, match="--mask-ratio"):
        small(mask_ratio=ratio)


def test_recipe(data):
    assert common.parse(mae.Config, []).schedule == "cosine"
    assert not common.parse(mae.Config, ["--no-normalize-targets"]).normalize_targets
    step = record_steps(data, "mae")[0]
    assert_only_matrices_decay(step, 0.05)
    assert step.run.opt.defaults["betas"] == (0.9, 0.95)
    fused = step.before["encoder.blocks.0.attn.qkv.weight"]
    assert fused.abs().max() == pytest.approx(math.sqrt(6 / (64 + 192)), rel=0.01)
