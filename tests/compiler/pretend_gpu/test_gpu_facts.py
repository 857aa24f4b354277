"""What a kernel is told of the GPUs is the client's, or the stated card's, or pretence."""

import json
import textwrap

import pytest

from harness import IMPORTS, scale_kernel
from plain_workers import kernel, value_of
from tld._client import connection
from tld._protocol import targets
from tld._protocol.model import Gpu, Gpus, ProcessGroup

PLAIN_HEAD = (
    "import functools, torch\n"
    "@functools.cache\n"
    "def sms(index): return torch.cuda.get_device_properties(index).multi_processor_count\n"
)
HEAD = IMPORTS + PLAIN_HEAD + "import tvm\nfrom tilelang.carver.arch import driver\n"
PROPERTIES = "torch.cuda.get_device_properties()"
DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Card"); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 17 * device, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1ul << 35; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = 1000 * device + which;
  return which < 1 || which > 120;
}
"""


def write_kernel(workspace, expression, target="sm_90a", settings=""):
    workspace.write("tld.toml", f'rehearse = false\ntarget = "{target}"\n{settings}')
    workspace.write("k.py", f"{HEAD}F = {expression}" + scale_kernel(factor="float(2 + F)"))


def answer(workspace):
    return workspace.factor() - 2


def state_of_rank(rank):
    """Describes one process of a job on eight GPUs. GPU 7 is a smaller one."""
    usual = targets.usual_card("sm_90a")
    cards = [usual] * 7 + [usual._replace(sm_count=114)]
    visible = [
        Gpu(card, f"{index:032x}", [1000 * index + which for which in range(120)])
        for index, card in enumerate(cards)
    ]
    group = ProcessGroup(8 + rank, 16)
    return {"device": cards[rank], "gpus": Gpus(visible, rank), "process_group": group}


@pytest.fixture
def as_rank(monkeypatch):
    real = connection.current_context

    def become(rank):
        state = state_of_rank(rank)
        monkeypatch.setattr(connection, "current_context", lambda: real()._replace(**state))

    return become


@pytest.mark.parametrize(
    ("expression", "on_3", "on_7"),
    [
        ("torch.cuda.device_count()", 8, 8),
        ("torch.cuda.current_device()", 3, 7),
        ("torch.accelerator.current_device_index()", 3, 7),
        ("torch.ones(1, device='cuda').device.index", 3, 7),
        ("torch.ones(1).to('cuda:5').get_device()", 5, 5),
        ("torch.cuda.set_device(5) or torch.cuda.current_device()", 5, 5),
        ("sms(torch.cuda.current_device())", 132, 114),
        ("sms(3)", 132, 132),
        (f"{PROPERTIES}.clock_rate", 3013, 7013),
        (f"int(str({PROPERTIES}.uuid)[-1])", 3, 7),
        ("torch.distributed.get_rank() if torch.distributed.is_initialized() else 0", 11, 15),
        ("torch.distributed.barrier() or torch.distributed.get_world_size()", 16, 16),
    ],
)
def test_each_rank_gets_its_own_answer(plain, expression, on_3, on_7):
    plain.client = state_of_rank(3)
    result = plain.elaborate(f"{PLAIN_HEAD}F = {expression}" + kernel("F"))
    plain.client = state_of_rank(7)
    assert (value_of(result), plain.value()) == (on_3, on_7)
    assert on_3 == on_7 or not plain.is_reusable(result)


@pytest.mark.parametrize(
    ("expression", "on_3", "on_7"),
    [
        ("sms(torch.cuda.current_device()) + torch.distributed.get_rank()", 132 + 11, 114 + 15),
        ("driver.get_device_attribute(106, 2)", 2106, 2106),
        ("tvm.cuda(7).multi_processor_count + tvm.cuda(7).exist + tvm.cuda(8).exist", 115, 115),
    ],
)
def test_the_daemon_gives_each_rank_its_own_answer(workspace, as_rank, expression, on_3, on_7):
    write_kernel(workspace, expression)
    for rank, expected in ((3, on_3), (7, on_7)):
        as_rank(rank)
        assert answer(workspace) == expected


def test_ranks_on_like_gpus_share_an_elaboration(workspace, as_rank):
    write_kernel(workspace, "sms(torch.cuda.current_device())")
    as_rank(0)
    answer(workspace)
    before = workspace.counters()["elaborations"]
    as_rank(3)
    assert (answer(workspace), workspace.counters()["elaborations"]) == (132, before)


STATED = {
    "sms(torch.cuda.current_device())": 40,
    "torch.cuda.device_count() > 0": 1,
    "torch.cuda.is_bf16_supported()": 1,
    "torch.cuda.is_bf16_supported(including_emulation=False)": 0,
    "torch.cuda.is_tf32_supported()": 0,
    "print(torch.cuda.memory_allocated()) or 1": 1,
}
MADE_UP = [
    "torch.cuda.device_count()",
    "torch.cuda.memory_allocated()",
    "len(torch.cuda.memory_stats())",
    f"{PROPERTIES}.memory_bus_width",
    f"len(str({PROPERTIES}.uuid))",
    f"getattr({PROPERTIES}, 'newer_than_tld', 1)",
]
MADE_UP_FOR_TILELANG = [
    "driver.get_persisting_l2_cache_max_size()",
    "driver.get_device_attribute(106) or 1",
    "len(tvm.cuda().driver_version or '')",
]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("expression", [*STATED, *MADE_UP])
def test_without_a_gpu_only_the_stated_cards_facts_are_servable(plain, expression):
    plain.client = {"default_target": "sm_75", "device": targets.usual_card("sm_75")}
    result = plain.elaborate(f"{PLAIN_HEAD}F = {expression}" + kernel("F"))
    assert bool(result.unservable) == (expression in MADE_UP)
    assert expression in MADE_UP or value_of(result) == STATED[expression]


def test_a_build_without_a_gpu_refuses_what_the_compiler_is_told_of_it(workspace):
    workspace.environ |= NO_GPU
    write_kernel(workspace, "sms(torch.cuda.current_device())", target="sm_75")
    assert answer(workspace) == 40
    for index, case in enumerate(MADE_UP_FOR_TILELANG):
        workspace.write(
            f"refused/{index}.py", f"{HEAD}F = {case}" + scale_kernel(factor="(2.0 + 0 * F)")
        )
    report = workspace.json("build", "refused", status=1)
    assert [found["code"] for found in report["diagnostics"]] == ["pretence"] * 3


def test_the_settings_state_the_number_of_gpus(workspace):
    workspace.environ |= NO_GPU
    write_kernel(workspace, "torch.cuda.device_count()", settings="device.count = 8")
    assert answer(workspace) == 8


def test_a_kernel_for_the_cpu_is_told_that_there_is_no_gpu(workspace):
    workspace.environ |= NO_GPU
    write_kernel(workspace, "torch.cuda.is_available() + torch.cuda.device_count()", target="c")
    assert answer(workspace) == 0


def test_the_driver_is_asked_about_every_gpu(workspace):
    workspace.write("driver.c", DRIVER)
    workspace.run(["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "driver.c"])
    printed = workspace.python("""
        import ctypes, json
        from tld import _cuda_driver
        ctypes.CDLL("./driver.so")
        print(json.dumps(_cuda_driver.visible_gpus()))
    """).stdout
    _, (device, uuid, attributes) = json.loads(printed)
    assert device == ["Card", 1075, 1076, 1016, 1097, 1081, 1039, 1 << 35, 1038]
    assert uuid == "11111111-1111-1111-1111-111111111111"
    assert (attributes[106], attributes[121]) == (1106, None)


# Real torch answers these in the test's process, and tld in its worker.
ASKING = """
import torch, tilelang, tvm

def answers(names):
    index, gpu = torch.cuda.current_device(), tvm.cuda(torch.cuda.current_device())
    properties = torch.cuda.get_device_properties(index)
    return {name: str(getattr(properties, name)) for name in names} | {
        "available": torch.cuda.is_available(),
        "count": torch.cuda.device_count(),
        "current": index,
        "of a tensor": str(torch.ones(1, device="cuda").device),
        "name": torch.cuda.get_device_name(),
        "capability": torch.cuda.get_device_capability(),
        "bf16": (torch.cuda.is_bf16_supported(), torch.cuda.is_bf16_supported(False)),
        "tvm": (gpu.exist, gpu.warp_size, gpu.max_clock_rate, gpu.multi_processor_count),
        "more of tvm": (gpu.max_shared_memory_per_block, gpu.compute_version, gpu.device_name),
    }
"""
COMPARING = """
@tilelang.jit(out_idx=[-1])
def same(names, expected):
    assert str(answers(names)) == expected, answers(names)

    @T.prim_func
    def main(y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            y[T.get_thread_binding()] = 7

    return main
"""


@pytest.mark.gpu
@pytest.mark.parametrize("client", ["tld.load", "tld build"])
def test_the_answers_are_those_of_real_torch(workspace, client):
    """A program tells the daemon of its GPUs, and for a command the daemon asks the driver."""
    workspace.write("asking.py", ASKING)
    workspace.write("k.py", IMPORTS + "from asking import answers\n" + COMPARING)
    program = textwrap.dedent("""
        import torch, tld
        from asking import answers
        properties = torch.cuda.get_device_properties(0)
        names = tuple(name for name in dir(properties) if not name.startswith("_"))
    """)
    if client == "tld.load":
        program += "torch.cuda.set_device(torch.cuda.device_count() - 1)\n"
        program += "print(tld.load('k.py:same')(names, str(answers(names)))().sum().item())"
        assert workspace.python(program).stdout.split()[-1] == "224"
    else:
        program += "print(f'# tld: names={names}, expected={str(answers(names))!r}')"
        directive = workspace.python(program).stdout.splitlines()[-1]
        workspace.edit("k.py", "@tilelang.jit", f"{directive}\n@tilelang.jit")
        assert workspace.json("build", "k.py")["kernels"][0]["library"]


@pytest.mark.gpu
def test_the_attributes_are_those_of_the_real_runtime():
    import ctypes

    import torch

    from tld import _cuda_driver

    torch.cuda.init()
    with open("/proc/self/maps") as maps:
        runtime = ctypes.CDLL(next(line.split()[-1] for line in maps if "/libcudart.so" in line))
    attributes, value = _cuda_driver.visible_gpus()[0].attributes, ctypes.c_int()
    for which in (1, 8, 10, 12, 13, 16, 36, 37, 38, 39, 81, 82, 97, 106, 108):
        assert runtime.cudaDeviceGetAttribute(ctypes.byref(value), which, 0) == 0
        assert attributes[which] == value.value, which


def test_the_decorators_of_dynamo_do_not_load_it(workspace):
    functions = (
        "(torch.compiler.disable(lambda: 1), torch.compiler.disable(recursive=False)(lambda: 2), "
        "torch.compiler.allow_in_graph(fn=lambda: 4), torch.compile(model=lambda: 8))"
    )
    is_loaded = "('torch._dynamo' in __import__('sys').modules)"
    write_kernel(workspace, f"sum(function() for function in {functions}) + 16 * {is_loaded}")
    assert answer(workspace) == 15
