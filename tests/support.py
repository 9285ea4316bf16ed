"""Small worlds and helpers that several test files share."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from cycleworld_core.models.corrector import Pairing, PaperCorrector
from cycleworld_core.models.schedule import Sampler
from cycleworld_core.models.taehv import Taehv, TaehvConfig
from cycleworld_core.models.transformer import CausalWan, TransformerConfig
from cycleworld_core.models.world import Card, World
from cycleworld_core.worlds.blank import RandomText
from cycleworld_core.worlds.checkpoints import read_weights, wan_network

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
COMMAND = [sys.executable, "-m", "cycleworld_app"]
TWO_PROCESSES = [
    *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
    *COMMAND[1:],
]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "app")]), "OMP_NUM_THREADS": "1"}
SMALL = TransformerConfig(32, 2, 48, 2, text_dim=8, freq_dim=16)
TINY_VAE = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
RED = "a red ball and a blue ball, gravity pulls down"

with torch.device("meta"):
    SHAPES_ONLY = Taehv(TaehvConfig())


def random_network(seed, config=SMALL):
    """Every parameter is random, so that no path through the network is silent."""
    torch.manual_seed(seed)
    network = CausalWan(config).eval().requires_grad_(False)
    for p in network.parameters():
        p.add_(torch.randn_like(p) * (0.5 / p[0].numel() ** 0.5 if p.ndim == 2 else 0.1))
    return network


def random_world(sampler=Sampler(), device="cpu"):
    """Wan's layout at a tiny size. It cannot decode."""
    corrector = PaperCorrector(random_network(2).to(device), Pairing({"noisy": 20.0, "clean": 20.0}))
    card = Card("random", "none", size=(48, 32), sampler=sampler, examples=("a", "b"))
    return World(card, RandomText(SMALL.text_dim), random_network(1).to(device), SHAPES_ONLY, corrector)


def reference_config(folder):
    return json.loads((folder / "config.json").read_text())


def reference_network(folder, file="weights.safetensors"):
    m = reference_config(folder)["model"]
    sizes = {
        key: m[key] for key in ("dim", "num_heads", "ffn_dim", "num_layers", "text_dim", "text_len", "freq_dim", "eps")
    }
    config = TransformerConfig(**sizes, channels=m["in_dim"], patch=m["patch_size"][1])
    return wan_network(read_weights(folder / file), config, file)


def reference_tensors(folder):
    return load_file(folder / "inputs.safetensors"), load_file(folder / "expected.safetensors")


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
