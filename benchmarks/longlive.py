"""LongLive's own code beside ours, in one process, with the same weights, noise, sizes, precision and threads.

    python benchmarks/longlive.py CHECKOUT [--dim 1536 --heads 12 --ffn 8960 --layers 2 --latent 16 24] [--lora 256]

CHECKOUT is NVlabs/LongLive at its branch v1.0. Both sides skip the text encoder and the decoder. Where FlashAttention
cannot run, PyTorch's attention stands in. The sizes that LongLive fixes for 1.3B are set to those chosen here.
"""

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor

import cycleworld_core as cw
from cycleworld_core.evaluation.profiling.counting import Work
from cycleworld_core.evaluation.profiling.speed import hardware, matmul_peak
from cycleworld_core.models.transformer import TransformerConfig
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.blank import blank_world
from cycleworld_core.worlds.checkpoints import wan_network

CHUNKS, SWITCH = 9, 7  # Chunks 4 to 6 have a full context and no switch.
STEADY = range(4, SWITCH)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def their_pipeline(args: argparse.Namespace, texts: list[Tensor], device: torch.device, dtype: torch.dtype) -> Any:
    for package in ("wan", "wan.modules", "pipeline", "utils"):  # without their __init__, which imports much more
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(args.checkout.joinpath(*package.split(".")))]
    with patch("torch.cuda.current_device", return_value=0):
        wrapper, causal = import_module("utils.wan_wrapper"), import_module("wan.modules.causal_model")
        interactive = import_module("pipeline.interactive_causal_inference").InteractiveCausalInferencePipeline
    kernels = import_module("wan.modules.attention")
    if device.type == "cpu" or not (kernels.FLASH_ATTN_2_AVAILABLE or kernels.FLASH_ATTN_3_AVAILABLE):

        def attention(*qkv: Tensor, **_: Any) -> Tensor:
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

        vars(causal)["attention"] = vars(import_module("wan.modules.model"))["flash_attention"] = attention

    sizes = {"dim": args.dim, "num_heads": args.heads, "ffn_dim": args.ffn, "num_layers": args.layers}
    with device:
        model = causal.CausalWanModel(**sizes, text_dim=texts[0].shape[1], local_attn_size=12, sink_size=3)
    torch.nn.init.normal_(model.head.head.weight, std=args.dim**-0.5)
    with patch.object(causal.CausalWanModel, "from_pretrained", return_value=model):
        generator = wrapper.WanDiffusionWrapper(timestep_shift=5.0, is_causal=True, local_attn_size=12, sink_size=3)

    def encode(text_prompts: list[int]) -> dict[str, Tensor]:
        text = texts[text_prompts[0]]
        return {"prompt_embeds": F.pad(text, (0, 0, 0, 512 - len(text)))[None].to(device, dtype)}

    settings = SimpleNamespace(
        denoising_step_list=[1000, 750, 500, 250],
        warp_denoising_step=True,
        num_frame_per_block=3,
        context_noise=0,
        global_sink=True,
        model_kwargs=SimpleNamespace(local_attn_size=12),
    )
    decoder = SimpleNamespace(decode_to_pixel=lambda latents, **_: latents)
    pipeline = interactive(settings, device, generator=generator.to(device, dtype), text_encoder=encode, vae=decoder)
    pipeline.num_transformer_blocks, pipeline.frame_seq_length = args.layers, args.latent[0] * args.latent[1] // 4

    def reshape_after(allocate: Any, name: str) -> Any:
        def allocated(*arguments: Any, **options: Any) -> None:
            allocate(*arguments, **options)
            for cache in getattr(pipeline, name):
                for key in "kv":
                    cache[key] = cache[key].new_zeros(*cache[key].shape[:2], args.heads, args.dim // args.heads)

        return allocated

    pipeline._initialize_kv_cache = reshape_after(pipeline._initialize_kv_cache, "kv_cache1")
    pipeline._initialize_crossattn_cache = reshape_after(pipeline._initialize_crossattn_cache, "crossattn_cache")
    return pipeline


def run_theirs(pipeline: Any, noise: Tensor) -> tuple[Tensor, float, float]:
    """The latents, the seconds of a chunk, and those of a switch."""
    passes, switch, recache = [], [], pipeline._recache_after_switch

    def timed_recache(*arguments: Any) -> None:
        began = now()
        recache(*arguments)
        switch.append(now() - began)

    hook = pipeline.generator.register_forward_hook(lambda *_: passes.append(now()))
    draws = (draw.flatten(0, 1) for chunk in noise for draw in chunk[1:])
    with (
        patch("torch.randn_like", lambda _: next(draws)),
        patch.object(pipeline, "_recache_after_switch", timed_recache),
    ):
        options = {"text_prompts_list": [[0], [1]], "switch_frame_indices": [3 * SWITCH], "return_latents": True}
        _, latents = pipeline.inference(torch.cat(list(noise[:, 0]), 1), **options)
    hook.remove()
    return latents, statistics.median(passes[5 * n + 4] - passes[5 * n - 1] for n in STEADY), switch[0]


def run_ours(world: cw.World, texts: list[Tensor], noise: Tensor) -> tuple[Tensor, float, float]:
    rollout, seconds = cw.Rollout(world, noise=noise.float(), monitor=False, decode=False), []
    for n in range(CHUNKS):
        began = now()
        if n == SWITCH:
            rollout.prepare(texts[1])
            switch = now() - began
        rollout.step(texts[n >= SWITCH])
        seconds.append(now() - began)
    return rollout.latents, statistics.median(seconds[n] for n in STEADY), switch


def chunk_flop(world: cw.World, text: Tensor) -> int:
    rollout = cw.Rollout(world, monitor=False, decode=False)
    for _ in range(STEADY[0]):
        rollout.step(text)
    with Work() as work:
        rollout.step(text)
    return work.flop


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    for name, default in {
        "dim": 64,
        "heads": 2,
        "ffn": 96,
        "layers": 3,
        "text-dim": 32,
        "lora": 0,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--latent", type=int, nargs=2, default=(6, 10), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--compile", action="store_true", help="compile our blocks")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    texts = [torch.randn(length, args.text_dim) for length in (128, 100)]
    noise = torch.randn(CHUNKS, 4, 1, 3, 16, *args.latent).to(device, dtype)

    times = defaultdict(list)
    with contextlib.redirect_stdout(io.StringIO()):
        pipeline = their_pipeline(args, texts, device, dtype)
        config = TransformerConfig(args.dim, args.heads, args.ffn, args.layers, text_dim=args.text_dim)
        weights = {key: x.clone() for key, x in pipeline.generator.model.state_dict().items()}
        world = blank_world("longlive", torch.device("meta"), dtype).resized((8 * args.latent[1], 8 * args.latent[0]))
        world = replace(world, generator=wan_network(weights, config, "LongLive"), corrector=None)
        accelerate(world, args.compile)
        if args.lora:  # as published: not merged. A new adapter adds zero, so the weights stay the same.
            adapter = LoraConfig(r=args.lora, target_modules=r"blocks\.\d+\.(\w+_attn\.[qkvo]|ffn\.[02])")
            pipeline.generator.model = get_peft_model(pipeline.generator.model, adapter).to(dtype)
        for _ in range(args.rounds + 1):  # in turn, so that both meet the same machine
            theirs, *their_times = run_theirs(pipeline, noise)
            ours, *our_times = run_ours(world, texts, noise)
            for name, pair in zip(("chunk", "switch"), zip(their_times, our_times, strict=True), strict=True):
                times[name].append(pair)
    error = (ours - theirs.cpu()).norm() / ours.norm()
    print(f"{hardware(device)}, {dtype}. The latents differ by {error:.1e} of their size.")
    for name, pairs in times.items():
        their_time, our_time = (statistics.median(side) for side in zip(*pairs[1:], strict=True))
        print(
            f"{name:7} LongLive {1000 * their_time:8.1f} ms   ours {1000 * our_time:8.1f} ms"
            f"   {their_time / our_time:.2f}x"
        )
    rate = chunk_flop(world, texts[0]) / statistics.median(ours for _, ours in times["chunk"][1:])
    peak = matmul_peak(device, dtype)
    print(f"Our chunk runs at {rate / 1e9:,.0f} GFLOP/s, {rate / peak:.0%} of the peak of {peak / 1e9:,.0f}.")


if __name__ == "__main__":
    main()
