"""Where a world runs, and in which precision."""

import torch

from cycleworld_core.errors import Refusal, require


def choose_device(device: str | torch.device | None, needs_gpu: bool) -> torch.device:
    if device is None:
        require(
            not needs_gpu or torch.cuda.is_available(),
            "This world needs an NVIDIA GPU with 24 GB, and PyTorch sees none. Try the world `balls`, "
            "or name another device with --device, which will be very slow.",
        )
        device = "cuda" if needs_gpu else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Refusal(f"The device {str(device)!r} is not available here. Try cpu, cuda or mps.") from error
    return torch.device(device)


def choose_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Full-size worlds were trained in bfloat16. Small ones gain nothing from it."""
    return torch.bfloat16 if precision == "bfloat16" and device.type != "cpu" else torch.float32
