"""Where and how one stage runs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.attention import SDPBackend, sdpa_kernel

from cycleworld_core.models.local import LocalNetwork
from cycleworld_core.models.trajectory import TrajectoryNetwork
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.processes import processes, rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.parallel import shard
from cycleworld_core.worlds.lora import ADAPTER, merge_lora, read_lora

ADAPTED = r"blocks\.\d+\.(attn[12]\.to_(q|k|v|out\.0)|ffn\.net\.(0\.proj|2))"
Net = TypeVar("Net", CausalWan, LocalNetwork, TrajectoryNetwork)


@dataclass(frozen=True)
class Job:
    folder: Path
    seed: int = 0
    device: str = "cpu"
    precision: Literal["bfloat16", "float32"] = "float32"
    compile: bool = False
    recompute: bool = False
    save_every: int = 500
    draws: str | None = None
    """The stage whose random draws this one shares, so that the two can be compared. By default, its own."""

    @contextmanager
    def autocast(self) -> Iterator[None]:
        kind, mixed = torch.device(self.device).type, self.precision == "bfloat16"
        # The CPU's fused attention has a bfloat16 backward pass that is ten times slower than the plain one.
        attention = sdpa_kernel(SDPBackend.MATH) if mixed and kind == "cpu" and not self.recompute else nullcontext()
        # Autocast's cache would hand a weight that was cast without gradients to a pass that needs them.
        with torch.autocast(kind, torch.bfloat16, enabled=mixed, cache_enabled=False), attention:
            yield

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.compile(function, dynamic=False) if self.compile and processes() == 1 else function

    def frozen(self, network: Net, sharded: bool = False) -> Net:
        """The network on this job's device. `sharded` spreads a large one over the processes."""
        return self._placed(self._recomputing(sharing_weights(network).eval()), sharded, regather=True)

    def trainee(self, start: Net, lora_rank: int = 0) -> Net:
        """A copy to train: all of its weights in float32, or only an adapter."""
        return self._placed(self.prepare(sharing_weights(start), lora_rank), sharded=True, regather=False)

    def prepare(self, network: Net, lora_rank: int) -> Net:
        self._recomputing(network).cpu().train().requires_grad_(True)
        if lora_rank:
            from peft import LoraConfig, inject_adapter_in_model

            torch.manual_seed(seed_for(self.seed, "lora"))
            inject_adapter_in_model(LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=ADAPTED), network)
        for p in network.parameters():
            if p.requires_grad:
                p.data = p.data.to(torch.float32, copy=True)
        return network

    def result(self, trainee: Net, start: Net) -> Net:
        """The trained network, frozen on the CPU in float32. Only the first process gets it; the others, `start`.

        An adapter is saved in peft's format, and merged.
        """
        options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
        state: dict[str, Any] = get_model_state_dict(trainee, options=options)
        if rank() > 0:
            return start
        network = copy.deepcopy(start).cpu().float().eval().requires_grad_(False)
        adapter = {f"base_model.model.{k.replace('.default', '')}": x for k, x in state.items() if ".lora_" in k}
        if not adapter:
            network.load_state_dict(state, assign=True)
            return network
        trainee.peft_config["default"].save_pretrained(self.folder / "adapter")  # type: ignore[index, union-attr]
        save_file(adapter, self.folder / "adapter" / ADAPTER)
        merge_lora(network, read_lora(self.folder / "adapter"))
        return network

    def _recomputing(self, network: Net) -> Net:
        if isinstance(network, CausalWan):
            network.recompute = self.recompute
        return network

    def _placed(self, network: Net, sharded: bool, regather: bool) -> Net:
        """The weights that are not trained are in bfloat16 if the network is large and the job's precision allows."""
        large = isinstance(network, CausalWan) and network.config.full_size
        dtype = torch.bfloat16 if large and self.precision == "bfloat16" else torch.float32

        def cast(p: nn.Parameter) -> None:
            if not p.requires_grad:
                p.data = p.data.to(self.device, dtype)

        if sharded and processes() > 1 and isinstance(network, CausalWan):
            shard(network, torch.device(self.device), regather, cast)
            return network
        for p in network.parameters():
            cast(p)
        return network.to(self.device)


def sharing_weights(network: Net) -> Net:
    """A frozen copy that takes no memory until it is moved or cast. The original is not touched by either."""
    return copy.deepcopy(network, {id(p): nn.Parameter(p.data, requires_grad=False) for p in network.parameters()})
