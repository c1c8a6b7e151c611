"""Check a loss of exercises.py against the script's own, by its value and its gradients.

    python docs/course/check.py barlow

From Python, check("barlow", your_function). Stop reading here: the answers are below.
"""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import barlow
import dino
import mae
import moco

Loss = Callable[..., Tensor]


class Exercise(NamedTuple):
    inputs: Callable[[], tuple[Any, ...]]
    right: list[Loss]
    mistakes: dict[str, Loss]  # what to say -> a loss with that mistake


def draw(*shape: int) -> Tensor:
    """Neither centred nor of unit length, so that leaving out a normalisation shows."""
    return 0.3 + torch.randn(shape) * (0.5 + torch.rand(shape))


def standardized(x: Tensor, dim: int, correction: int = 0) -> Tensor:
    return (x - x.mean(dim, keepdim=True)) / x.std(dim, keepdim=True, correction=correction)


def barlow_by(
    a: Tensor, b: Tensor, weight: float, norm: Loss = lambda z: standardized(z, 0), sign: int = 1
) -> Tensor:
    c = norm(a).T @ norm(b) / len(a)
    off_diagonal = c - c.diagonal().diag()
    return (1 - c.diagonal()).square().sum() + sign * weight * off_diagonal.square().sum()


def moco_by(q: Tensor, k: Tensor, tau: float, unit: int | None = 1, over: int = 1) -> Tensor:
    q, k = (x if unit is None else F.normalize(x, dim=unit) for x in (q, k))
    return -2 * tau * (q @ k.T / tau).log_softmax(over).diagonal().mean()


def dino_by(s: Tensor, t: Tensor, c: Tensor, tau_s: float, tau_t: float, over: int = 1) -> Tensor:
    return -(((t - c) / tau_t).softmax(over) * (s / tau_s).log_softmax(over)).sum(1).mean()


def dino_right(s: Tensor, t: Tensor, c: Tensor, tau_s: float, tau_t: float) -> Tensor:
    targets = ((t - c) / tau_t).softmax(dim=1).detach()
    return dino.dino_loss(torch.stack([s, s]), targets[None], tau_s)


def mae_right(predictions: Tensor, patches: Tensor, hidden: Tensor) -> Tensor:
    return mae.reconstruction_loss(predictions[hidden][None], patches[hidden][None].detach(), True)


def ijepa_by(
    p: Tensor, h: Tensor, targets: Tensor, over: int | None = 2, distance: Loss = F.smooth_l1_loss
) -> Tensor:
    return distance(p[targets], (h if over is None else standardized(h, over))[targets].detach())


EXERCISES = {
    "barlow": Exercise(
        lambda: (z := draw(16, 6), z + draw(16, 6), 0.3),
        [barlow.barlow_loss],
        {
            "the wrong dimension: standardise each feature over the batch": partial(
                barlow_by, norm=lambda z: standardized(z, 1)
            ),
            "the wrong dimension: C is features by features": lambda a, b, w: barlow_by(
                a.T, b.T, w
            ),
            "the projections are not standardised": partial(barlow_by, norm=lambda z: z),
            "the variance divides by B - 1, so C cannot reach 1: give correction=0": partial(
                barlow_by, norm=lambda z: standardized(z, 0, correction=1)
            ),
            "the wrong sign on the second term": partial(barlow_by, sign=-1),
            "the second term is missing": partial(barlow_by, sign=0),
            "the second term's weight is lambda, not 1 - lambda": lambda a, b, w: barlow_by(
                a, b, 1 - w
            ),
        },
    ),
    "moco": Exercise(
        lambda: (q := draw(8, 6), q + draw(8, 6), 0.2),
        [lambda q, k, tau: moco.contrastive_loss(q, k.detach(), tau)],
        {
            "the wrong dimension: each query's softmax is over the keys": partial(moco_by, over=0),
            "the wrong dimension: each row has unit length": partial(moco_by, unit=0),
            "the queries and keys are not of unit length": partial(moco_by, unit=None),
        },
    ),
    "dino": Exercise(
        lambda: (draw(8, 6) / 5, draw(8, 6) / 5, draw(6).detach() / 5, 0.1, 0.04),
        [dino_right],
        {
            "the wrong dimension: each softmax is over the prototypes": partial(dino_by, over=0),
            "the centre is not subtracted": lambda s, t, c, *taus: dino_by(s, t, 0 * c, *taus),
            "the wrong sign on the centre": lambda s, t, c, *taus: dino_by(s, t, -c, *taus),
            "the temperatures are swapped": lambda s, t, c, a, b: dino_by(s, t, c, b, a),
            "p and q are swapped": lambda s, t, c, a, b: dino_by(t - c, s, 0 * c, b, a),
        },
    ),
    "mae": Exercise(
        lambda: (draw(2, 2000, 12), 1 + 2 * draw(2, 2000, 12), torch.rand(2, 2000) < 0.75),
        [mae_right, lambda p, x, hidden: F.mse_loss(p[hidden], standardized(x, 2)[hidden])],
        {
            "only the hidden patches count": lambda p, x, h: mae_right(p, x, h | ~h),
            "it scores the visible patches": lambda p, x, h: mae_right(p, x, ~h),
            "the targets are not standardised": lambda p, x, h: F.mse_loss(p[h], x[h]),
            "the wrong dimension: standardise each patch over its own pixels": lambda p, x, h: (
                F.mse_loss(p[h], standardized(x, 1)[h])
            ),
        },
    ),
    "ijepa": Exercise(
        lambda: (draw(4, 8, 6), draw(4, 8, 6), torch.rand(4, 8).argsort(1) < 3),
        [ijepa_by],
        {
            "the wrong dimension: LayerNorm is over a token's features": partial(ijepa_by, over=1),
            "the teacher's tokens lack their LayerNorm": partial(ijepa_by, over=None),
            "the distance is squared, and not smooth L1": partial(ijepa_by, distance=F.mse_loss),
            "only the targets count": lambda p, h, targets: ijepa_by(p, h, targets | ~targets),
        },
    ),
}


def measure(loss: Loss, exercise: Exercise, seed: int) -> list[Tensor]:
    """The loss and its gradients in the first two inputs. MAE's second, the pixels, gets none."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        a, b, *rest = exercise.inputs()
    learned = [a.requires_grad_(), b.clone().requires_grad_()]
    value = loss(a, b if exercise is EXERCISES["mae"] else learned[1], *rest)
    value = torch.as_tensor(value)  # .item() leaves a float, which has no gradient
    if value.ndim or not value.requires_grad:
        return [value.detach()]
    return [value.detach().float(), *torch.autograd.grad(value, learned, materialize_grads=True)]


def is_close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= 1e-3 * b.norm())  # loose enough for any usual epsilon


def fault(method: str, loss: Loss) -> str | None:
    exercise = EXERCISES[method]
    try:
        value, *gradients = measure(loss, exercise, 0)
    except NotImplementedError:
        raise
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        return f"it does not give a loss, but the error: {error}"
    if value.ndim:
        return f"it must be one number, and has the shape {tuple(value.shape)}"
    if not gradients:
        return "the loss has no gradient: look for an .item(), a detach or a no_grad"
    for right in exercise.right:
        expected, first, second = measure(right, exercise, 0)
        if is_close(value, expected) and gradients[1].any() and not second.any():
            return "a missing stop-gradient: the value is right, but the teacher gets a gradient"
        if is_close(value, expected):
            is_right = all(map(is_close, gradients, (first, second)))
            return None if is_right else "the value is right, but a detach cuts off some gradient"
    for said, wrong in exercise.mistakes.items():
        if is_close(value, measure(wrong, exercise, 0)[0]):
            return said
    a, b = (measure(loss, exercise, i)[0] / measure(right, exercise, i)[0] for i in (0, 1))
    if is_close(a, b) and a < 0:
        return "the wrong sign: lowering this loss would make the method worse"
    if is_close(a, b):
        return f"it is {a:.3g} times the right value: check your sums, means and constants"
    return f"it gives {value:.4g}, where the formula gives {expected:.4g}"


def check(method: str, loss: Loss) -> bool:
    found = fault(method, loss)
    print(f"{method}: not yet; {found}" if found else f"{method}: right, in value and in gradient")
    return not found


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in EXERCISES:
        sys.exit(f"usage: python check.py {'|'.join(EXERCISES)} [YOUR_FILE.py]")
    name, path = [*sys.argv[1:], Path(__file__).with_name("exercises.py")][:2]
    try:
        sys.exit(not check(str(name), runpy.run_path(str(path))[str(name)]))
    except NotImplementedError:
        sys.exit(f"{name}: not written yet; fill in its function in {path}")
