"""The trajectory corrector's network: it reads a short state from a whole chunk, and runs that state backwards."""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from cycleworld_core.models.local import step_conditions

FEATURES = 8  # of each picture, at the least
STEP_GAIN = 0.3


@dataclass(frozen=True)
class TrajectoryConfig:
    channels: int
    """Of a latent frame, which has one cell."""
    frames: int
    """In a chunk."""
    pictures: int
    """How many pictures a frame's channels split into."""
    text_dim: int = 0
    """Leading columns of the embedding that it reads as the prompt."""
    action_dim: int = 0
    """Columns for the actions of each frame. Those of a whole chunk end the embedding."""
    state: int = 8
    width: int = 96


class Perceptron(nn.Module):
    """With residual layers that are gated, as in the local corrector."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2 * depth))

    def forward(self, *inputs: Tensor) -> Tensor:
        h, layers = self.first(torch.cat(inputs, -1)), list(self.blocks)
        for gate, value in zip(layers[::2], layers[1::2], strict=True):
            h = h + gate(h).tanh() * value(h)
        return self.last(h)


class TrajectoryNetwork(nn.Module):
    def __init__(self, config: TrajectoryConfig) -> None:
        super().__init__()
        self.config = c = config
        conditions, features = 1 + c.text_dim + c.action_dim, max(FEATURES, c.state)
        self.look = Perceptron(c.channels // c.pictures, features, c.width, 1)
        self.read = Perceptron(c.frames * (c.pictures * features + conditions), c.state, c.width, 2)
        self.step = Perceptron(c.state + conditions, c.state, c.width, 2)
        self.show = Perceptron(c.state + conditions, c.channels, c.width, 3)
        for p in self.step.last.parameters():
            nn.init.zeros_(p)

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        """The frames that end with the chunk x [batch, frames, channels, 1, 1], one for each of the conditions."""
        c = self.config
        pictures = rearrange(x.float(), "b f (p c) 1 1 -> b (f p) c", p=c.pictures)
        states = [self.read(self.look(pictures).flatten(1), conditions[:, -c.frames :].flatten(1))]
        for condition in reversed(conditions[:, 1:].unbind(1)):
            states.insert(0, states[0] + STEP_GAIN * self.step(states[0], condition))
        return self.show(torch.stack(states, 1), conditions)[..., None, None]

    def conditions(self, *embeddings: Tensor) -> Tensor:
        """[batch, frames, a constant, the prompt and the frame's actions], for chunks that follow each other."""
        c, like = self.config, self.show.first.weight
        return torch.cat([step_conditions(each.to(like), c.frames, c.text_dim, c.action_dim) for each in embeddings], 1)
