"""The rivals: each method built the usual way, from lightly, timm or transformers and a DataLoader.

Each has the sizes, views and optimiser of our script's defaults.
"""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly calls its maker's server

import torch
from lightly import loss as losses, transforms
from lightly.models import modules, utils
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms.functional import to_pil_image
from transformers import ViTConfig, ViTModel

import common
import ijepa
from small_data_ssl import machine


def thesis_vit(arch: str) -> nn.Module:
    width, depth, heads, patch = common.VITS[arch]
    shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    config = ViTConfig(image_size=64, patch_size=patch, intermediate_size=4 * width, **shape)
    return ViTModel(config, add_pooling_layer=False)


def timm_vit(arch: str, **options: Any) -> Any:
    width, depth, heads, patch = common.VITS[arch]
    shape = {"embed_dim": width, "depth": depth, "num_heads": heads, "num_classes": 0}
    return VisionTransformer(img_size=64, patch_size=patch, **shape, **options)


def two_views() -> Any:
    views = (transforms.BYOLView1Transform, transforms.BYOLView2Transform)
    return transforms.BYOLTransform(*(v(64, min_scale=0.25, gaussian_blur=0) for v in views))


class Peer(nn.Module):
    transform: Callable[[Any], list[Tensor]]

    def after_update(self) -> None:
        if hasattr(self, "teacher"):
            utils.update_momentum(self.student, self.teacher, 0.99)


class Barlow(Peer):
    """The Barlow thesis' stack, written from its description."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        self.encoder, self.transform = thesis_vit(arch), two_views()
        self.head = modules.BarlowTwinsProjectionHead(common.VITS[arch][0], 1024, 1024)
        self.loss = losses.BarlowTwinsLoss(0.01)

    def forward(self, *views: Tensor) -> Tensor:
        return self.loss(*(self.head(self.encoder(v).last_hidden_state[:, 0]) for v in views))


class Moco(Peer):
    def __init__(self, arch: str) -> None:
        super().__init__()
        encoder, self.transform = timm_vit(arch), two_views()
        encoder.patch_embed.requires_grad_(False)
        head = modules.MoCoProjectionHead(encoder.embed_dim, 1024, 256, 3, batch_norm=True)
        self.student = nn.Sequential(encoder, head)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.predictor = modules.MoCoProjectionHead(256, 1024, 256, 2, batch_norm=True)
        self.loss = losses.NTXentLoss(0.2)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        q_a, q_b = (self.predictor(self.student(view)) for view in (a, b))
        return self.loss(q_a, self.teacher(b)) + self.loss(q_b, self.teacher(a))


class Dino(Peer):
    def __init__(self, arch: str) -> None:
        super().__init__()
        self.transform = transforms.DINOTransform(
            64, (0.25, 1), 32, (0.05, 0.25), n_local_views=4, gaussian_blur=(0, 0, 0)
        )

        def network(drop_path: float) -> nn.Module:
            encoder = timm_vit(arch, dynamic_img_size=True, drop_path_rate=drop_path)
            head = modules.DINOProjectionHead(encoder.embed_dim, 512, 256, 1024)
            return nn.Sequential(encoder, head)

        self.student, self.teacher = network(0.1), network(0).requires_grad_(False)
        self.loss = losses.DINOLoss(1024)

    def forward(self, *views: Tensor) -> Tensor:
        return self.loss([self.teacher(v) for v in views[:2]], [self.student(v) for v in views])


class Mae(Peer):
    def __init__(self, arch: str) -> None:
        super().__init__()
        vit, self.transform = timm_vit(arch), transforms.MAETransform(64, min_scale=0.25)
        self.encoder = modules.MaskedVisionTransformerTIMM(vit)
        sizes = {"decoder_embed_dim": 192, "decoder_depth": 4, "decoder_num_heads": 3}
        self.decoder = modules.MAEDecoderTIMM(64, 8, embed_dim=vit.embed_dim, **sizes)

    def forward(self, view: Tensor) -> Tensor:
        keep, hide = utils.random_token_mask((len(view), 65), 0.75, device=view.device)
        seen = self.decoder.embed(self.encoder.encode(view, idx_keep=keep))
        x = utils.repeat_token(self.decoder.mask_token, (len(view), 65))
        x = self.decoder.decode(utils.set_at_index(x, keep, seen.type_as(x)))
        target = utils.normalize_mean_var(utils.get_at_index(utils.patchify(view, 8), hide - 1))
        return nn.functional.mse_loss(self.decoder.predict(utils.get_at_index(x, hide)), target)


class Ijepa(Peer):
    """lightly's masked ViT and predictor. Our script draws the masks, so that their sizes agree."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        vit = timm_vit(arch)
        self.transform = transforms.MAETransform(64, min_scale=0.5)  # a crop and a flip
        self.student = modules.MaskedVisionTransformerTIMM(vit)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.predictor = modules.IJEPAPredictorTIMM(64, 6, vit.embed_dim, 192, 3)
        self.masks = ijepa.mask_sampler(ijepa.Config(), grid=8)

    def forward(self, view: Tensor) -> Tensor:
        drawn = self.masks(len(view), view.device)
        contexts, targets = (list(masks.unbind(dim=1)) for masks in drawn)
        with torch.no_grad():  # these ViTs have a CLS token, which is left out
            tokens = self.teacher.encode(view)[:, 1:]
            tokens = nn.functional.layer_norm(tokens, tokens.shape[-1:])
            answers = torch.cat([utils.get_at_index(tokens, target) for target in targets])
        seen = self.student.encode(view, idx_keep=contexts[0] + 1)
        return nn.functional.smooth_l1_loss(self.predictor(seen, contexts, targets), answers)


PEERS: dict[str, Callable[[str], Peer]] = {"barlow": Barlow, "moco": Moco, "dino": Dino, "mae": Mae}
PEERS["ijepa"] = Ijepa


class Views(Dataset[list[Tensor]]):
    def __init__(self, pixels: Tensor, transform: Callable[[Any], list[Tensor]]) -> None:
        self.images, self.transform = [to_pil_image(image) for image in pixels], transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> list[Tensor]:
        return self.transform(self.images[i])


def steps(
    model: Peer,
    pixels: Tensor,
    batch: int,
    device: torch.device,
    stack: str,
    precision: str = "auto",
) -> Iterator[None]:
    """Yields before each step, for ever.

    `thesis` has four workers and fp32 (TF32 on a GPU). `lightly` has a worker for every core, half
    precision where we use it, and a fused optimiser. `tuned` is that, compiled.
    """
    torch.backends.cuda.matmul.allow_tf32 = True
    is_plain = stack == "thesis"
    precision = "fp32" if is_plain else machine.pick_precision(device, precision)
    opt = torch.optim.AdamW(model.to(device).parameters(), 5e-4, fused=not is_plain or None)
    scaler = torch.GradScaler(device.type, enabled=precision == "fp16")
    forward = torch.compile(model) if stack == "tuned" else model
    images = Views(pixels, model.transform)
    loader = DataLoader(
        images,
        batch,
        sampler=RandomSampler(images, num_samples=10**8),  # no pause between epochs
        num_workers=4 if is_plain else os.cpu_count() or 1,
        pin_memory=device.type == "cuda",
    )
    for views in loader:
        yield
        with machine.autocast(device, precision):
            loss = forward(*(view.to(device, non_blocking=True) for view in views))
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        model.after_update()
