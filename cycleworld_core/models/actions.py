"""Actions as a world's networks read them: further columns of the prompt's embedding."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from cycleworld_core.errors import Refusal, require


@dataclass(frozen=True)
class ActionSpace:
    """A vector per picture, standardised; or one of a few `choices`, each a whole number."""

    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    choices: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """Numbers in one action."""
        return 1 if self.choices else len(self.mean)

    @property
    def width(self) -> int:
        """Columns of the embedding for one action."""
        return len(self.choices or self.mean)

    @property
    def typical(self) -> Tensor:
        """Stands for the action that led to a video's first picture, which nobody knows."""
        return torch.tensor(self.choices[:1] or self.mean, dtype=torch.float64)

    def checked(self, actions: ArrayLike | Tensor, batch: int) -> Tensor:
        """[batch, time, size], from that or [time, size]. An action of one number needs no axis of its own."""
        try:
            x = torch.tensor(np.asarray(actions.detach().cpu() if isinstance(actions, Tensor) else actions, float))
        except (TypeError, ValueError) as error:
            raise Refusal(f"Actions must be an array of numbers [time, {self.size}].") from error
        given = list(x.shape)
        x = x[:, None] if x.ndim == 1 and self.size == 1 else x
        x = x[None] if x.ndim == 2 else x
        require(
            x.ndim == 3 and x.shape[2] == self.size and len(x) in (1, batch),
            f"Actions must have the shape [time, {self.size}], or [{batch}, time, {self.size}], not {given}.",
        )
        require(x.isfinite().all(), "An action holds a number that is not finite.")
        require(
            not self.choices or torch.isin(x, torch.tensor(self.choices)).all(),
            f"Each action must be one of {', '.join(map(str, self.choices[:20]))}.",
        )
        return x.expand(batch, -1, -1)

    def embed(self, embedding: Tensor, actions: Tensor) -> Tensor:
        """Append a chunk's actions [batch, pictures, size] to the first row of an embedding [batch, length, width]."""
        if self.choices:
            codes = actions == torch.tensor(self.choices)
        else:
            mean, deviation = torch.tensor([self.mean, self.deviation], dtype=torch.float64)
            codes = (actions - mean) / deviation.where(deviation > 0, 1)
        columns = F.pad(codes.flatten(1)[:, None].to(embedding), (0, 0, 0, embedding.shape[1] - 1))
        return torch.cat([embedding, columns], -1)
