"""Fetches kernels from the daemon and runs them, without importing tilelang.

With no GPU, it runs them on the CPU.
"""

import sys
from pathlib import Path

import torch

import tld

HERE = Path(__file__).parent
DEVICE, TARGET = ("cuda", None) if torch.cuda.is_available() else ("cpu", "c")

scale_add = tld.load(HERE / "scale_add.py", target=TARGET)
x, y = torch.rand(2, 1000, device=DEVICE)
torch.testing.assert_close(scale_add(x, y, alpha=2.0), 2.0 * x + y)
print(f"scale_add matches PyTorch on the {DEVICE} device")

tiled_copy = tld.load(HERE / "tiled_copy.py", target=TARGET)
kernel = tiled_copy.compile(256, 256, dtype=torch.float32)
source = torch.rand(256, 256, device=DEVICE)
torch.testing.assert_close(kernel(source), source)
print(f"tiled_copy matches too; its key is {kernel.key[:12]}")

print(f"tilelang was {'' if 'tilelang' in sys.modules else 'never '}imported")
