"""Uses tile-kernels through its public wrappers only."""

import torch
from tile_kernels import engram, mhc, moe, quant

torch.set_default_device("cuda")

moe.topk_gate(torch.randn(4096, 72), 6)

activations = torch.randn(4096, 2048, dtype=torch.bfloat16)
quant.cast_back(quant.per_token_cast(activations, "e4m3", 128), "bf16", (1, 128))

weights = torch.randn(4, 2048, dtype=torch.bfloat16)
engram.fused_weight(weights, weights)

mix = torch.randn(4096, 4, 4)
mhc.mhc_sinkhorn_fwd(mix, torch.empty_like(mix), 10, 1e-6)
mhc.mhc_sinkhorn_bwd(mix, mix, torch.empty_like(mix), 10, 1e-6)
