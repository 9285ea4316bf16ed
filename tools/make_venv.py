"""Make .venv for the Makefile, if the pinned PyTorch has wheels for this Python and this computer.

It has to run on the old Pythons that it refuses, so it keeps to their syntax.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST, NEWEST = (3, 11), (3, 14)
PLATFORMS = (
    "Linux with glibc 2.28 or later on x86-64 or ARM64, macOS 14 or later on Apple silicon, and Windows on x86-64"
)
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PYTHON = ".venv/bin/python"


def numbers(version: str) -> "tuple[int, ...]":
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def has_wheels() -> bool:
    system, machine = platform.system(), platform.machine().lower()
    if system == "Linux":
        library, version = platform.libc_ver()
        return machine in ("x86_64", "aarch64") and library == "glibc" and numbers(version) >= (2, 28)
    if system == "Darwin":
        return machine == "arm64" and numbers(platform.mac_ver()[0]) >= (14,)
    return system == "Windows" and machine == "amd64"


def output(*command: str) -> str:
    """What a command prints, or nothing if it fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def create() -> None:
    needed = "Cycle-World needs Python {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if Path(".venv").exists():
        if not OLDEST <= numbers(output(PYTHON, "--version")) <= NEWEST:
            sys.exit(f"{needed}, and the folder .venv has no such Python. Delete that folder, and run make again.")
        return
    if not OLDEST <= numbers(platform.python_version()) <= NEWEST:
        sys.exit(f"{needed}, and this is {platform.python_version()}. Name another: PYTHON=python3.12 make run")
    if not has_wheels():
        sys.exit(f"PyTorch has no wheels for this computer ({platform.platform()}). It has them for {PLATFORMS}.")
    made = False
    try:
        made = subprocess.call([sys.executable, "-m", "venv", ".venv"]) == 0
    finally:
        if not made:  # Half a .venv would fail every later attempt.
            shutil.rmtree(".venv", ignore_errors=True)
    if not made:
        sys.exit("Python could not make .venv. On Debian and Ubuntu, install python3-venv.")


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/proc/driver/nvidia").exists()


def wants_cpu_build() -> bool:
    """Only on Linux does the usual build bring gigabytes of CUDA libraries."""
    return platform.system() == "Linux" and not has_nvidia_driver() and os.environ.get("TORCH") != "cuda"


def install_cpu_build() -> None:
    """From pip's own sources if they have it, and otherwise from PyTorch's."""
    (pin,) = re.findall(r"(?m)^torch==(\S+)", Path("constraints.txt").read_text("utf-8"))
    installed = output(PYTHON, "-c", "from importlib.metadata import version; print(version('torch'))")
    if installed.partition("+")[0] == pin:
        return
    print("There is no NVIDIA driver, so PyTorch is installed without CUDA. For CUDA all the same, set TORCH=cuda.")
    install = [PYTHON, "-m", "pip", "install", "--no-deps", f"torch=={pin}+cpu"]
    if subprocess.call(install, stderr=subprocess.DEVNULL) and subprocess.call([*install, "--index-url", CPU_INDEX]):
        print("That build cannot be reached. The usual one is installed instead, which takes several GB.")


def main() -> None:
    create()
    if wants_cpu_build():
        install_cpu_build()


if __name__ == "__main__":
    main()
