"""All that needs a GPU, in one command: python benchmarks/gpu_report.py OUT

It runs the GPU tests and a step of each training stage, times each mode at full size with random weights, profiles
one chunk, and writes OUT/report.md. No download is needed. Each part has a time limit, and they add up to 10 minutes.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
CYCLEWORLD = [sys.executable, "-m", "cycleworld_app"]
BENCH = [*CYCLEWORLD, "bench", "--world", "longlive", "--random-weights", "--chunks", "4"]


def profile() -> None:
    import torch

    import cycleworld_core as cw
    from cycleworld_core.worlds.acceleration import accelerate
    from cycleworld_core.worlds.blank import blank_world

    world = blank_world("longlive", torch.device("cuda"), torch.bfloat16, light=True)
    accelerate(world)
    rollout = cw.Rollout(world)
    for _ in range(5):
        rollout.step("a")
    with torch.profiler.profile() as profiler:
        rollout.step("a")
    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=20))


def main(out: Path) -> int:
    out.mkdir(parents=True, exist_ok=True)
    failures = 0
    with TemporaryDirectory() as scratch, (out / "report.md").open("w", encoding="utf-8") as report:
        train = [*CYCLEWORLD, "train", "tiny", "--device", "cuda", "--compute.precision", "bfloat16", "--out", scratch]
        parts = {
            "Tests": ([sys.executable, "-m", "pytest", "-q", "-k", "cuda or the_gpu_agrees"], 130),
            "Every training stage": (train, 60),
            "Unguided, and the paper's guidance": (BENCH, 80),
            "The fast mode": ([*BENCH, "--target", "clean"], 50),
            "The fast mode, compiled": ([*BENCH, "--target", "clean", "--compile"], 230),
            "Profile of an unguided chunk": ([sys.executable, __file__, "--profile"], 50),
        }
        for title, (command, seconds) in parts.items():
            try:
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
                failed, text = bool(done.returncode), done.stdout + (done.stderr[-3000:] if done.returncode else "")
            except subprocess.TimeoutExpired:
                failed, text = True, f"Stopped after {seconds} s."
            failures += failed
            print(f"## {title}{': FAILED' * failed}\n\n```\n{text.strip()}\n```\n", file=report, flush=True)
            print(title, "failed" if failed else "passed", flush=True)
    return failures


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(profile() if sys.argv[1] == "--profile" else main(Path(sys.argv[1])))
