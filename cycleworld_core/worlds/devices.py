"""Where a world runs, and in which precision."""

import os
import shutil

import torch

from cycleworld_core.errors import Refusal


def choose_device(device: str | torch.device | None, needs_gpu: bool) -> torch.device:
    if device is None:
        if needs_gpu and not torch.cuda.is_available():
            raise Refusal(
                f"This world needs an NVIDIA GPU with 24 GB, and PyTorch sees none. {_why_no_cuda()} "
                "Or try a small world, or name another device with --device, which will be very slow."
            )
        device = "cuda" if needs_gpu else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        lacks_cuda = str(device).startswith("cuda") and not torch.cuda.is_available()
        remedy = _why_no_cuda() if lacks_cuda else "Try cpu, cuda or mps."
        raise Refusal(f"The device {str(device)!r} is not available here. {remedy}") from error
    return torch.device(device)


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return (
            f"This build of PyTorch, {torch.__version__}, has no CUDA. If the computer has an NVIDIA GPU and its "
            "driver, install a CUDA build: https://pytorch.org/get-started/locally/"
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it."
    if shutil.which("nvidia-smi") is None:
        return "No NVIDIA driver is installed: there is no nvidia-smi. Install one, or give the container its GPU."
    return (
        f"This build of PyTorch needs a driver for CUDA {torch.version.cuda}. If nvidia-smi shows an older version, "
        "update the driver or install a PyTorch for that version."
    )


def choose_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Full-size worlds were trained in bfloat16. Small ones gain nothing from it."""
    return torch.bfloat16 if precision == "bfloat16" and device.type != "cpu" else torch.float32
