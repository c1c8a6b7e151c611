"""Around a step: which weights decay, clipping, a teacher's moving average, and Muon.

Muon: Jordan et al. 2024, with the scale of Liu et al. 2025, "Muon is Scalable for LLM Training".
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from small_data_ssl.cli import InputError, note


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two optimiser groups: weights and tokens, which decay; biases and gains, which do not."""
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]


def gradient_norm(model: nn.Module) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])


def clip_each(model: nn.Module, limit: float) -> Tensor:
    """Scale each tensor's gradient down to `limit` on its own. Returns the whole one's old norm."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norms = torch.stack(torch._foreach_norm(gradients))
    torch._foreach_mul_(gradients, (limit / (norms + 1e-6)).clamp(max=1).unbind())
    return norms.norm()


@torch.no_grad()
def ema_update(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """teacher <- momentum * teacher + (1 - momentum) * student, for all parameters at once."""
    torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 1 - momentum)


def starting_momentum(chosen: float | None, steps: int, usual: float = 0.996) -> float:
    """Where an EMA's ramp to 1 begins: as chosen or else the usual, lowered to suit a short run.

    Such a ramp leaves exp(-(1 - momentum) * steps / 2) of the teacher at its random start.
    """
    safe = max(0, 1 - 10 / steps)  # leaves under 1%
    if chosen is None:
        return min(usual, safe)
    if chosen > safe:
        left = math.exp(-(1 - chosen) * steps / 2)
        note(
            f"warning: after {steps} steps from momentum {chosen}, the teacher will still be about "
            f"{left:.0%} its random initial weights. --momentum {int(safe * 1e4) / 1e4} avoids that"
        )
    return chosen


def orthogonalize(x: Tensor) -> Tensor:
    """Matrices U S V^T, (L, M, N) -> about U V^T: all but the least of S become near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT  # so that x x^T is the smaller square
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)  # now no singular value is above 1
    for _ in range(5):  # Newton-Schulz: each s becomes 3.4445 s - 4.775 s^3 + 2.0315 s^5
        square = x @ x.mT
        x = torch.baddbmm(x, 2.0315 * square @ square - 4.775 * square, x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum for `matrices`, and AdamW for the model's other weights."""

    beta = 0.95

    def __init__(
        self, model: nn.Module, matrices: list[Tensor], lr: float, weight_decay: float, **adamw: Any
    ) -> None:
        groups = decay_groups(model, weight_decay)
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in set(matrices)]
        for shape in sorted({m.shape for m in matrices}):  # those of one shape go as one batch
            groups.append({"params": [m for m in matrices if m.shape == shape]})
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True, **adamw)

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        if getattr(self, "found_inf", False):  # fp16 overflowed; under fp16, this waits for the GPU
            return
        for group in self.param_groups[2:]:  # the first two are AdamW's
            weights, lr = group["params"], group["lr"]
            decay = self.param_groups[0]["weight_decay"]  # the one that a script may ramp
            gradient = torch.stack([weight.grad for weight in weights])
            # The first weight keeps the group's state. Only AdamW's loader needs the step.
            if not (state := self.state[weights[0]]):
                state.update(momentum=torch.zeros_like(gradient), step=torch.tensor(0.0))
            momentum = state["momentum"].lerp_(gradient, 1 - self.beta)
            ahead = gradient.lerp_(momentum, self.beta)  # Nesterov's
            updates = orthogonalize(ahead.flatten(2))  # a convolution's filters are its rows
            scale = 0.2 * max(updates.shape[1:]) ** 0.5  # entries of about 0.2, as AdamW's are
            torch._foreach_mul_(weights, 1 - lr * decay)
            updates = updates.to(gradient).contiguous().view(gradient.shape)
            torch._foreach_sub_(weights, updates.unbind(), alpha=lr * scale)
            for weight in weights:
                weight.grad = None  # so that AdamW passes it by
        super().step()


def muon(
    model: nn.Module, lr: float, weight_decay: float, decay_all: bool = False, **adamw: Any
) -> Muon:
    """Muon for the matrices of every trained block, a decoder's or predictor's too."""
    in_blocks = [p for name, p in model.named_parameters() if ".blocks." in name]
    matrices: list[Tensor] = [p for p in in_blocks if p.ndim > 1 and p.requires_grad]
    if not matrices:
        raise InputError("--muon is for a ViT or --arch conv, and not for a ResNet")
    opt = Muon(model, matrices, lr, weight_decay, **adamw)
    opt.param_groups[1]["weight_decay"] = weight_decay * decay_all  # of biases and gains
    return opt
