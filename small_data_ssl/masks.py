"""Random masks of rectangles, on a square grid of patches: I-JEPA's two samplers, and DINOv2's."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from small_data_ssl import machine
from small_data_ssl.cli import InputError


class Rectangles(NamedTuple):
    """I-JEPA's context blocks, or its target blocks."""

    number: int  # for each image
    scale: tuple[float, float]  # each covers this share of the image
    aspect: tuple[float, float] = (1, 1)  # height / width

    def sizes(self, grid: int, span: int) -> Tensor:
        """1000 equally likely pairs of height and width. One number sets both area and aspect."""
        area = (grid**2 * torch.linspace(*self.scale, 1000)).floor()
        ratio = torch.linspace(*self.aspect, 1000)
        sides = torch.stack([area * ratio, area / ratio], dim=1).sqrt().round().long()
        return sides.clamp(max=span)


def random_blocks(sizes: Tensor, batch: int, number: int, grid: int, span: int) -> Tensor:
    """(B, number, N) booleans: rectangles at random, in the first `span` rows and columns."""
    device = sizes.device
    size = sizes[torch.randint(len(sizes), (batch,), device=device)][:, None, :, None]  # per image
    start = (torch.rand(batch, number, 2, 1, device=device) * (span - size + 1)).long()
    line = torch.arange(grid, device=device)
    rows, columns = ((line >= start) & (line < start + size)).unbind(dim=2)
    return (rows[..., :, None] & columns[..., None, :]).flatten(2)


def require(what: str, patches: int, more_than: int) -> None:
    if patches <= more_than:
        raise InputError(
            f"with these masks {what} can have as few as {max(0, patches)} patches, and it needs "
            f"more than {more_than}"
        )


class EvenMasks(nn.Module):
    """Ours. It has the official block sizes, but reaches every patch and cuts contexts at random.

    The lengths C and T are the same in every step, so it compiles and never waits for the device.
    To that end a context with too few patches borrows some from outside its block, and a small
    target repeats some of its own.
    """

    def __init__(
        self, grid: int, contexts: Rectangles, targets: Rectangles, overlap: bool, min_keep: int
    ) -> None:
        super().__init__()
        self.grid, self.contexts, self.targets = grid, contexts.number, targets.number
        self.target_sizes = nn.Buffer(targets.sizes(grid, span=grid), persistent=False)
        self.context_sizes = nn.Buffer(contexts.sizes(grid, span=grid), persistent=False)
        target_area, context_area = self.target_sizes.prod(dim=1), self.context_sizes.prod(dim=1)
        self.holes = 0 if overlap else targets.number  # targets cut out of each context
        # T is the largest target, and C the official sampler's average, or what fits.
        self.target_length = int(target_area.max())
        average = round(float((context_area - self.holes * target_area).float().mean()))
        room = grid**2 - self.holes * self.target_length
        self.context_length = min(room, max(average, min_keep + 1))
        require("a target", int(target_area.min()), 0)
        require("a context block", int(context_area.min()), min_keep)
        require("the image outside the targets", room, min_keep)

    def forward(self, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        def ranked(priority: Tensor) -> Tensor:  # highest first; equals in random order
            return (priority + torch.rand_like(priority) / 2).argsort(dim=2, descending=True)

        grid = self.grid
        in_target = random_blocks(self.target_sizes, batch, self.targets, grid, span=grid)
        in_context = random_blocks(self.context_sizes, batch, self.contexts, grid, span=grid)
        in_hole = in_target[:, : self.holes].any(dim=1, keepdim=True)
        contexts = ranked(in_context.float() - 2 * in_hole)[..., : self.context_length]
        slots = torch.arange(self.target_length, device=device)
        slots = slots % in_target.sum(dim=2, keepdim=True)  # 9 patches in 12: 0, ..., 8, 0, 1, 2
        return contexts, ranked(in_target.float()).gather(2, slots)


class OfficialMasks(nn.Module):
    """The official code's, with its faults. It places blocks one short of the edge, so on an 8 x 8
    grid it never uses the last row or column: 15 of the 64 patches. It then cuts each context to
    the batch's shortest by keeping the first patches, which favours the top rows.

    Its lengths depend on what it drew. So it draws on the CPU, where asking for them is no wait.
    """

    def __init__(
        self, grid: int, contexts: Rectangles, targets: Rectangles, overlap: bool, min_keep: int
    ) -> None:
        super().__init__()
        self.grid, self.contexts, self.targets = grid, contexts.number, targets.number
        self.holes, self.min_keep = 0 if overlap else targets.number, min_keep
        self.target_sizes = targets.sizes(grid, span=grid - 1)  # no buffers, so they stay here
        self.context_sizes = contexts.sizes(grid, span=grid - 1)
        # With smaller blocks, the official code would draw again for ever.
        require("a target", int(self.target_sizes.prod(dim=1).min()), min_keep)
        require("a context block", int(self.context_sizes.prod(dim=1).min()), min_keep)

    def forward(self, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        def first_patches(masks: Tensor) -> Tensor:  # as many as the batch's smallest mask has
            order = (~masks).byte().argsort(dim=2, stable=True)
            return machine.with_free_length(order[..., : int(masks.sum(dim=2).min())], device)

        grid = self.grid
        target_size = self.target_sizes[torch.randint(1000, (1,))]  # one for the whole batch
        context_size = self.context_sizes[torch.randint(1000, (1,))]
        in_target = random_blocks(target_size, batch, self.targets, grid, span=grid - 1)
        in_context = in_target.new_zeros(batch, self.contexts, grid**2)
        failures = 0  # after every 20, one more target may stay in the context
        while (too_short := in_context.sum(dim=2, keepdim=True) <= self.min_keep).any():
            in_hole = in_target[:, : max(0, self.holes - failures // 20)].any(dim=1, keepdim=True)
            redrawn = random_blocks(context_size, batch, self.contexts, grid, span=grid - 1)
            in_context = torch.where(too_short, redrawn & ~in_hole, in_context)
            failures += 1
        return first_patches(in_context), first_patches(in_target)


def block_masks(count: int, grid: int, ratio: tuple[float, float], device: torch.device) -> Tensor:
    """DINOv2's, (count, N) booleans. Half of the crops have a mask, and the rest have none.

    As in the official sampler, each of those has a quota from its own slice of `ratio`, and takes
    random rectangles that fit within it. Ours makes 30 tries, so that no shape depends on chance.
    """

    def rand(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=device)

    place = rand().argsort()  # (count,), a shuffle. The crops in its first half get a mask
    share = ratio[0] + (ratio[1] - ratio[0]) * (place + rand()) / (count // 2)
    quota = (grid**2 * share).floor() * (place < count // 2)  # (count,), in patches
    line = torch.arange(grid, device=device)
    mask = torch.zeros(count, grid**2, dtype=torch.bool, device=device)
    for size, stretch, position in zip(*(rand(30, n).unbind(1) for n in (1, 1, 2)), strict=True):
        room = quota - mask.sum(dim=1)
        # An area from 4 patches up to what is left, and an aspect log-uniform from 0.3 to 1 / 0.3.
        area, aspect = 4 + (room[:, None] - 4) * size, 0.3 ** (2 * stretch - 1)
        sides = torch.cat([area * aspect, area / aspect], dim=1).sqrt().round()  # (count, 2)
        start = (position * (grid - sides + 1)).floor()[..., None]
        rows, columns = ((line >= start) & (line < start + sides[..., None])).unbind(dim=1)
        new = (rows[:, :, None] & columns[:, None, :]).flatten(1) & ~mask
        fits = (new.sum(dim=1) <= room) & (sides < grid).all(dim=1)
        mask = mask | (new & fits[:, None])
    return mask
