"""Write each loss from its chapter's formula, without looking at the script. Then check it:

    python docs/course/check.py barlow

B is the number of images, D of features, K of prototypes and N of patches. Each loss is one number.
Where the formula has a teacher, it is for you to keep the gradient from reaching it.
"""

from torch import Tensor


def barlow(z_a: Tensor, z_b: Tensor, redundancy_weight: float) -> Tensor:
    """The two views' projections, each (B, D), not yet standardised; and lambda."""
    raise NotImplementedError


def moco(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """One direction, l(q, k). Both are (B, D), not yet of unit length. The keys are a teacher's."""
    raise NotImplementedError


def dino(student: Tensor, teacher: Tensor, centre: Tensor, tau_s: float, tau_t: float) -> Tensor:
    """One pair of crops: the scores s and t, each (B, K), and the centre (K,). Average over B."""
    raise NotImplementedError


def mae(predictions: Tensor, patches: Tensor, is_hidden: Tensor) -> Tensor:
    """Predicted and true patches, each (B, N, pixels); and which are hidden, as booleans (B, N)."""
    raise NotImplementedError


def ijepa(predictions: Tensor, teacher: Tensor, is_target: Tensor) -> Tensor:
    """Predicted and the teacher's tokens, each (B, N, D); and the targets, as booleans (B, N)."""
    raise NotImplementedError
