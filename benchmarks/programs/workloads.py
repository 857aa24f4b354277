"""GPU operations written for stock TileLang. Run as a script, it saves a hash of each result."""

import hashlib
import importlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tilelang
import torch

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [ROOT / "examples", ROOT / "benchmarks" / "kernels"]
MODULES = ("reference", "flash_attention", "gemm", "rms_norm", "scale_add", "tiled_copy")
sys.path[:0] = map(str, FOLDERS)


def make_inputs():
    torch.manual_seed(0)

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, device="cuda").to(dtype)

    return {
        "vectors": random(2, 1 << 24).unbind(),
        "matrices": random(2, 4096, 4096, dtype=torch.float16).unbind(),
        "heads": random(3, 16, 2048, 64, dtype=torch.float16).unbind(),
        "rows": (random(16384, 1024), random(1024)),
        "tokens": random(8192, 7168, dtype=torch.bfloat16),
        "gain": random(7168, dtype=torch.bfloat16),
        "fp8": (random(8192, 7168, dtype=torch.float8_e4m3fn), random(8192, 56)),
        "scores": random(65536, 256),
        "weights": random(1 << 20, 8).abs(),
        "mixes": random(1 << 18, 4, 4),
        "streams": (random(4096, 4, 7168, dtype=torch.bfloat16), random(4096, 4)),
    }


def operations(given):
    """By name. The kernels' modules are imported afresh, so none has been compiled yet."""
    for name in list(sys.modules):
        if name.partition(".")[0] in (*MODULES, "tile_kernels"):
            del sys.modules[name]
    reference, attention, gemm, norm, axpy, copy = map(importlib.import_module, MODULES)
    moe, quant, mhc = (
        importlib.import_module(f"tile_kernels.{n}") for n in ("moe", "quant", "mhc")
    )
    tokens, (streams, mix) = given["tokens"], given["streams"]
    plain_factory = []

    def rms_norm():
        plain_factory[:] = plain_factory or [tilelang.compile(norm.rms_norm(1024), out_idx=[-1])]
        return plain_factory[0](*given["rows"])

    def into(like, function, *inputs, after=()):
        output = torch.empty_like(like)
        function(*inputs, output, *after)
        return output

    return {
        "reference scale_add": lambda: reference.scale_add(1 << 24)(*given["vectors"]),
        "reference gemm": lambda: reference.gemm()(*given["matrices"]),
        "reference attention": lambda: reference.attention()(*given["heads"]),
        "example flash_attention": lambda: attention.flash_attention(16, 2048, 64)(*given["heads"]),
        "example gemm": lambda: gemm.matmul(4096, 4096, 4096)(*given["matrices"]),
        "example rms_norm": rms_norm,
        "example scale_add": lambda: axpy.scale_add(*given["vectors"], 2.0),
        "example tiled_copy": lambda: copy.tiled_copy(4096, 4096)(given["matrices"][0]),
        "tile-kernels topk_gate": partial(moe.topk_gate, given["scores"], 8),
        "tile-kernels normalize_weight": partial(moe.normalize_weight, given["weights"]),
        "tile-kernels per_token_cast": partial(quant.per_token_cast, tokens, "e4m3", 128),
        "tile-kernels per_block_cast": partial(quant.per_block_cast, tokens, "e4m3", (128, 128)),
        "tile-kernels per_channel_cast": partial(quant.per_channel_cast, tokens, "e4m3", 128),
        "tile-kernels cast_back": partial(quant.cast_back, given["fp8"], "bf16", (1, 128)),
        "tile-kernels swiglu_forward": partial(quant.swiglu_forward, tokens, "bf16"),
        "tile-kernels norm_forward": partial(quant.norm_forward, tokens, given["gain"], 1e-6),
        "tile-kernels sinkhorn": partial(
            into, given["mixes"], mhc.mhc_sinkhorn_fwd, given["mixes"], after=(10, 1e-6)
        ),
        "tile-kernels expand": partial(into, streams, mhc.expand_to_mhc_fwd, tokens[:4096]),
        "tile-kernels pre_apply_mix": partial(
            into, tokens[:4096], mhc.mhc_pre_apply_mix_fwd, streams, mix
        ),
    }


def digests(named):
    """Run each operation once, side by side because nvcc is slow. Gives a hash of its results."""

    def digest(operation):
        result = operation()
        tensors = [
            each for each in (result if isinstance(result, tuple) else [result]) if each is not None
        ]
        raw = (each.contiguous().view(torch.uint8).cpu().numpy().tobytes() for each in tensors)
        return hashlib.sha256(b"".join(raw)).hexdigest()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(named, pool.map(digest, named.values()), strict=True))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(digests(operations(make_inputs()))))
