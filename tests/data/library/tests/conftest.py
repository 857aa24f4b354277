import pytest
import torch


@pytest.fixture(params=[1 << 20])
def x(request):
    return torch.randn(request.param, device="cuda")
