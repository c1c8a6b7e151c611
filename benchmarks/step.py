"""Time a Barlow Twins step, augmentation included: barlow.py beside the thesis' stack.

    bash run_all.sh benchmark

The thesis' stack is written from its description: transformers' ViT, lightly's head, loss and
Pillow transforms, a DataLoader with four workers, and fp32 (TF32 on a GPU).
"""

import os
import tempfile
import time
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_pil_image

import barlow
import common
import machine
import prepare
from plumbing import Parser, bounded, launch

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly calls its maker's server
WARM_UP = 2  # steps that are not timed


def now(device: torch.device) -> float:
    torch.zeros(1, device=device).item()  # waits for the device
    return time.perf_counter()


def ours(cfg: barlow.Config, device: torch.device) -> list[float]:
    """When each step of barlow.py's own loop ended."""
    ends, update = [], common.Run.update

    def timed(run: common.Run) -> None:
        update(run)
        ends.append(now(device))

    with patch.object(common.Run, "update", timed):
        barlow.main(cfg)
    return ends


class TwoViews(Dataset[list[Tensor]]):
    def __init__(self, pixels: Tensor) -> None:
        from lightly.transforms.byol_transform import BYOLView1Transform, BYOLView2Transform

        self.images = [to_pil_image(image) for image in pixels]
        self.transforms = [
            view(input_size=64, min_scale=0.25, gaussian_blur=0)
            for view in (BYOLView1Transform, BYOLView2Transform)
        ]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> list[Tensor]:
        return [transform(self.images[i]) for transform in self.transforms]


def thesis(cfg: barlow.Config, device: torch.device) -> list[float]:
    from lightly.loss import BarlowTwinsLoss
    from lightly.models.modules import BarlowTwinsProjectionHead
    from transformers import ViTConfig, ViTModel

    torch.backends.cuda.matmul.allow_tf32 = True
    width, depth, heads = common.VITS[cfg.arch][:3]
    shape = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    config = ViTConfig(image_size=64, patch_size=8, intermediate_size=4 * width, **shape)
    encoder = ViTModel(config, add_pooling_layer=False)
    head = BarlowTwinsProjectionHead(width, 1024, 1024)
    model, criterion = nn.ModuleList([encoder, head]).to(device), BarlowTwinsLoss(0.01)
    opt = torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay)
    pixels = prepare.for_pretraining(cfg.data, 64, cfg.cache)[0].pixels[: cfg.n]
    ends = []
    for views in DataLoader(TwoViews(pixels), cfg.batch_size, shuffle=True, num_workers=4):
        loss = criterion(
            *(head(encoder(view.to(device)).last_hidden_state[:, 0]) for view in views)
        )
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        ends.append(now(device))
    return ends


def main() -> None:
    parser = Parser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=bounded(int, 1, 14), default=5, help="default: 5")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    device = machine.pick_device(args.device)
    seconds = {}
    with tempfile.TemporaryDirectory() as out:
        cfg = barlow.Config(n=250 * (WARM_UP + args.steps), data="shapes", out=out, epochs=1)
        cfg.device, cfg.schedule, cfg.eval_every, cfg.save_every = args.device, "cosine", 0, 0
        for stack in (ours, thesis):
            ends = stack(cfg, device)
            seconds[stack] = median(ends[i] - ends[i - 1] for i in range(WARM_UP, len(ends)))
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"barlow.py, {machine.pick_precision(device)}: {seconds[ours]:.3f} s a step")
    print(f"the thesis' stack: {seconds[thesis]:.3f} s a step")
    print(f"ratio: {seconds[thesis] / seconds[ours]:.2f}")


if __name__ == "__main__":
    launch(main)
