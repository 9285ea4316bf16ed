"""All that needs a GPU, in one command: python benchmarks/gpu_report.py OUT

It runs the GPU tests and a step of each training stage, times each mode at full size with random weights, profiles
one chunk, and writes OUT/report.md. No download is needed. Each part is a process of its own, with a time limit.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
CYCLEWORLD = [sys.executable, "-m", "cycleworld_app"]
BENCH = [*CYCLEWORLD, "bench", "--world", "longlive", "--chunks", "6", "--mode"]
SECONDS = 300  # for each part


def profile() -> None:
    import torch

    import cycleworld_core as cw
    from cycleworld_core.evaluation.profiling.modes import MODES
    from cycleworld_core.evaluation.profiling.speed import matmul_peak

    world = MODES["unguided"].world("longlive", torch.device("cuda"), torch.bfloat16)
    print(f"Large matrix products sustain {matmul_peak(world.device, torch.bfloat16) / 1e12:.0f} TFLOP/s.")
    rollout = cw.Rollout(world, monitor=False)
    for _ in range(5):
        rollout.step("a")
    with torch.profiler.profile() as profiler:
        rollout.step("a")
    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=20))


def run(command: list[str]) -> tuple[bool, str]:
    """Whether the command passed, and what it wrote."""
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"Stopped after {SECONDS} s."
    return (False, done.stdout + done.stderr[-3000:]) if done.returncode else (True, done.stdout)


def main(out: Path) -> int:
    out.mkdir(parents=True, exist_ok=True)
    failures = 0
    with TemporaryDirectory() as scratch, (out / "report.md").open("w", encoding="utf-8") as report:
        tests = ["tests/test_efficiency.py", "tests/test_reference_rollouts.py", "-k", "cuda or the_gpu_agrees"]
        train = [*CYCLEWORLD, "train", "tiny", "--device", "cuda", "--compute.precision", "bfloat16", "--out", scratch]
        parts = {
            "Tests": [sys.executable, "-m", "pytest", "-q", *tests],
            "Every training stage": train,
            "Each mode": [*BENCH, "unguided", "local", "fast", "paper", "paper-24gb"],
            "Each mode, compiled": [*BENCH, "unguided", "local", "fast", "paper", "--compile"],
            "Two steps, compiled": [*BENCH, "unguided", "--steps", "2", "--compile"],
            "Profile of an unguided chunk": [sys.executable, __file__, "--profile"],
        }
        for title, command in parts.items():
            passed, text = run(command)
            failures += not passed
            heading = title if passed else f"{title}: FAILED"
            print(f"## {heading}\n\n```\n{text.strip()}\n```\n", file=report, flush=True)
            print(heading, flush=True)
    return failures


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(profile() if sys.argv[1] == "--profile" else main(Path(sys.argv[1])))
