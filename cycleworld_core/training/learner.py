"""A network in training: its optimisers, learning-rate schedule and running average."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from cycleworld_core.processes import rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.muon import Muon
from cycleworld_core.training.parallel import average_unsharded, shard_like, unsharded, whole
from cycleworld_core.training.settings import Count, Decay, Positive, Range, Settings, Share


@dataclass(frozen=True)
class Optimiser(Settings):
    lr: Annotated[float, Range(0, 10, "(]")] = 2e-3
    betas: tuple[Decay, Decay] = (0.9, 0.98)
    weight_decay: Annotated[float, Range(0, 10)] = 0.03
    muon: bool = True
    """Train the matrices inside the blocks with Muon, which gets far more from each sample than AdamW."""
    warmup: Share = 0.01
    """Share of the steps over which the rate rises from zero."""
    decay: Share = 0.7
    """Share of the steps over which it falls to zero at the end."""
    clip: Positive = 1.0
    """Largest norm of the gradient."""
    accumulate: Count = 1
    """Batches per update."""
    ema: Decay = 0.0
    """Decay of a running average of the weights, which is then the stage's result. 0 keeps none."""
    eps: Annotated[float, Range(0, 1, "(]")] = 1e-8
    """AdamW's. Gradients below it are damped."""


class Learner:
    def __init__(self, model: nn.Module, config: Optimiser) -> None:
        self.model, self.config = model, config
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(trained.values())
        self.average = [p.detach().clone() for p in self.parameters] if config.ema else []
        inner = {name for name, p in trained.items() if config.muon and p.ndim == 2 and "blocks." in name}
        rest = [p for name, p in trained.items() if name not in inner]
        decay = 0 if inner else config.weight_decay
        self.optimisers: list[torch.optim.Optimizer] = []
        if rest:  # An adapter has only matrices.
            self.optimisers.append(
                torch.optim.AdamW(rest, config.lr, config.betas, config.eps, weight_decay=decay, fused=True)
            )
        if inner:
            matrices = [p for name, p in trained.items() if name in inner]
            self.optimisers.append(Muon(matrices, config.lr, config.weight_decay))
        self.owner = {p: o for o in self.optimisers for p in o.param_groups[0]["params"]}

    def learn(self, loss: Callable[[int], Tensor], progress: float) -> Tensor:
        """One update, at a `progress` from 0 to 1. `loss` draws the batch of a slot.

        An update has `accumulate` slots per process, each with its own seed, so two processes compute
        what one does with twice the accumulation.
        """
        c, key, total = self.config, int(torch.randint(2**62, ())), []
        self.model.zero_grad()
        for slot in range(rank() * c.accumulate, (rank() + 1) * c.accumulate):
            torch.manual_seed(seed_for(key, slot))
            value = loss(slot) / c.accumulate
            value.backward()
            total.append(value.detach())
        torch.manual_seed(key)
        average_unsharded([p.grad for p in self.parameters if p.grad is not None])
        norm = unsharded(nn.utils.clip_grad_norm_(self.parameters, c.clip))
        rate = c.lr * min(1, progress / c.warmup if c.warmup else 1, (1 - progress) / c.decay if c.decay else 1)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        if self.average:
            torch._foreach_lerp_(self.average, [p.detach() for p in self.parameters], 1 - c.ema)
        return torch.stack(total).sum() + 0 * norm  # not finite if the gradient was not

    def state(self) -> dict[str, Any]:
        """Whole tensors, however the network is sharded. Every process must call this."""
        return {
            "parameters": [whole(p) for p in self.parameters],
            "average": [whole(p) for p in self.average],
            "moments": [{key: whole(x) for key, x in self._moments(p).items()} for p in self.parameters],
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for mine, saved in zip(self.parameters + self.average, state["parameters"] + state["average"], strict=True):
            mine.copy_(shard_like(saved, mine))
        for p, moments in zip(self.parameters, state["moments"], strict=True):
            self._moments(p).update({key: shard_like(x, p) for key, x in moments.items()})

    @torch.no_grad()
    def finish(self) -> None:
        """Leave the result in the network."""
        for p, average in zip(self.parameters, self.average, strict=False):
            p.copy_(average)

    def _moments(self, p: Tensor) -> dict[str, Tensor]:
        return self.owner[p].state[p]
