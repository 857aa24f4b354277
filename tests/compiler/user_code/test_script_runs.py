"""A rehearsal gets through a script's failures and slow code, and reports what it calls."""

import textwrap

import pytest

from plain_workers import kernel

SCALE = kernel("n", "n")
OF_TENSOR = kernel("len(x)", "x")


def script(driver, definition=SCALE):
    return f"import torch\n{definition}\n{textwrap.dedent(driver)}"


def in_main(driver):
    """For code that an import must not run, since only a rehearsal leaves it."""
    return script("if __name__ == '__main__':\n" + textwrap.indent(driver, "    "))


# By name: the file, and the values of `n` that it asks for.
HABITS = {
    "argparse_defaults": (
        script("""
        import argparse
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--n", type=int, default=384)
            parser.add_argument("--times", type=int, choices=[2, 3], required=True)
            args = parser.parse_args()
            scale(args.n * args.times)
        """),
        [768],
    ),
    "placement": (
        script(
            """
        torch.manual_seed(0)
        generator = torch.Generator(device="cuda").manual_seed(1)
        layer = torch.nn.Linear(4, 640).to("cuda")
        with torch.device("cuda"):
            inside = torch.ones(768)
        given = [
            torch.ones(128).cuda(),
            torch.ones(256).to("cuda:0", torch.float32),
            torch.randn(384, device="cuda", generator=generator),
            layer(torch.ones(4, device=torch.device(0))),
            inside,
        ]
        torch.set_default_device("cuda")
        for x in [*given, torch.zeros(512)]:
            if x.is_cuda and x.device.type == "cuda" and x.device == given[0].device:
                scale(x)
        """,
            OF_TENSOR,
        ),
        [128, 256, 384, 512, 640, 768],
    ),
    "index_tensors": (
        script("""
        lengths = torch.tensor([100, 28, 0, 128], device="cuda")
        scale(lengths.cumsum(0)[-1].item())
        scale(len(lengths.nonzero()) * 128)
        scale(int(lengths[lengths > 50].numel()) * 256)
        rows = torch.randn(4, 1 << 20, device="cuda")[lengths > 0]
        scale(rows.shape[0] * 256 + sum(lengths.tolist()))
        """),
        [256, 384, 512, 1024],
    ),
    "huge_tensors": (
        script(
            """
        a = torch.randn(1 << 17, 1 << 17, dtype=torch.float16).cuda()
        outer = torch.ones(1 << 16, 1, device="cuda") * torch.ones(1, 1 << 16, device="cuda")
        if (a @ a.T).abs().max().item() >= 0:
            scale(torch.softmax(a.float(), -1).sum(0))
            scale(outer[0])
        """,
            OF_TENSOR,
        ),
        [1 << 16, 1 << 17],
    ),
    "missing_reference": (
        script("""
        import no_such_library
        from no_such_library.ops import *
        from no_such_library.ops import attention

        @no_such_library.jit
        def reference(x): ...

        def main():
            x = torch.randn(256, device="cuda")
            expected, _ = attention(reference(x))
            assert torch.allclose(scale(256) and T.launch(x), expected)
            no_such_library.testing.do_bench(lambda: scale(512))

        if __name__ == "__main__":
            main()
        """),
        [256, 512],
    ),
    "missing_helpers": (
        script("""
        from no_such_library import contiguous, normalize

        @contiguous
        def run(x):
            x, _ = normalize(x)
            small, large = x.view(1, 1, 1, -1), torch.ones(1, 1, 4096, 256, device="cuda")
            attended = torch.nn.functional.scaled_dot_product_attention(small, large, large)
            scale(attended.shape[-1])

        run(torch.randn(256, device="cuda"))
        """),
        [256],
    ),
    "after_a_failure": (
        script("scale(128)\nopen('absent')\nscale(256)\nraise SystemExit(3)"),
        [128, 256],
    ),
    "after_running_out_of_memory": (
        script("scale(128)\nbytearray(1 << 40)\nscale(256)"),
        [128, 256],
    ),
    "a_failure_that_is_caught": (
        script("try:\n    1 / 0\n    scale(128)\nexcept ZeroDivisionError:\n    scale(256)"),
        [256],
    ),
    "a_call_that_must_fail": (
        script("import pytest\nwith pytest.raises(TypeError):\n    scale(128) + 1\nscale(256)"),
        [256],
    ),
    "an_endless_loop": (in_main("while True:\n    pass\nscale(256)"), [256]),
    "a_loop_that_calls_new_kernels": (
        script("""
        for n in range(1, 4):
            for trip in range(30_000):
                pass
            scale(n)
        """),
        [1, 2, 3],
    ),
    "half_of_a_sum": (
        in_main("n = 0\nfor trip in range(10**9):\n    n += 1\nscale(n)\nscale(256)"),
        [256],
    ),
    "a_successful_exit": (
        in_main("import sys\nscale(128)\nsys.exit(0)\nscale(256)"),
        [128],
    ),
    "a_test_that_fails_by_hand": (
        script("""
        import pytest
        def test_results():
            scale(128)
            pytest.fail("the results differ")
            with pytest.raises(ValueError):
                pass
            scale(256)
            pytest.xfail("a known fault")
            scale(384)
        """),
        [128, 256],
    ),
    "a_cheap_statement_after_much_work": (
        in_main(
            "x = torch.ones(2)\n[x + 1 for _ in range(4990)]\nscale(len([-x for _ in range(64)]))"
        ),
        [64],
    ),
    "a_module_inside_dynamo": (
        in_main(
            "from torch._dynamo.utils import counters\nscale(isinstance(counters, dict) * 128)"
        ),
        [128],
    ),
    "a_repeated_call": (script("scale(256)\nscale(n=256)"), [256]),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_no_obstacle(plain, habit):
    text, sizes = HABITS[habit]
    assert sorted(plain.rehearsed_values(text)) == sizes


def test_at_most_sixteen_calls_of_a_kernel_are_taken(plain):
    found, _ = plain.rehearse(script("for n in range(40):\n    scale(n)"))
    assert [call.kwargs["n"] for call in found] == [str(n) for n in range(16)]


def test_every_case_of_a_test_is_run_if_all_calls_are_wanted(plain):
    test = "import pytest\n@pytest.mark.parametrize('n', range(40))\ndef test_it(n):\n    scale(n)"
    found, _ = plain.rehearse(script(test), most_calls=30)
    assert [call.kwargs["n"] for call in found] == [str(n) for n in range(30)]


def test_an_expression_may_be_as_long_as_python_allows(plain):
    total = " + ".join(["1"] * 2000)
    driver = f"N = {total}\ndef more():\n    return {total}\nif {total}:\n    scale(N + more())"
    assert plain.rehearsed_values(script(driver)) == [4000]


AUTOGRAD = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return T.launch(x.flatten()).view(x.shape)

    @staticmethod
    def backward(ctx, dy):
        assert type(dy) is torch.Tensor and dy.is_cuda
        scale(len(dy))
        return T.launch(dy.flatten()).view(dy.shape), T.launch(*ctx.saved_tensors)

large, small, w, bias = (
    torch.randn(shape, device="cuda", requires_grad=True)
    for shape in [(4096, 256), (8, 256), (256,), (256,)]
)
"""


@pytest.mark.parametrize(
    ("backward", "rows"),
    [
        ("(Scale.apply(large, w) + bias).sum().backward()", 4096),
        ("Scale.apply(Scale.apply(small, w) * 2, w.exp()).backward(torch.ones(8, 256))", 8),
        ("torch.autograd.grad((Scale.apply(small, w).half() * bias).sum(), w)\nw.grad = w + 0", 8),
        ("torch.nn.LayerNorm(256)(Scale.apply(large, w)).mean().backward()", 4096),
        ("y = small * 2\ny[:] = Scale.apply(small, w)\ntorch.autograd.backward(y.sum())", 8),
        ("(small * w).sum().backward()\nScale.apply(small, w).sum().backward()", 8),
    ],
)
def test_autograd_goes_on_where_tensors_with_and_without_data_meet(plain, backward, rows):
    driver = f"{AUTOGRAD}{backward}\nassert type(w.grad) is torch.Tensor\nscale(len(w.grad))"
    found, failures = plain.rehearse(script(driver))
    assert failures == {}
    assert [int(call.kwargs["n"]) for call in found] == [rows, 256]


@pytest.mark.parametrize(("values", "is_certain"), [([1, 2], True), ([0, 0], False)])
def test_a_missing_function_is_taken_to_write_only_to_blank_tensors(plain, values, is_certain):
    driver = f"import absent\nx = torch.tensor({values})\nabsent.fill(x)\nscale(int(x[0]))"
    (call,), _ = plain.rehearse(script(driver))
    assert call.marks.may_be_wrong != is_certain


def test_calls_and_the_first_failure_are_reported_on_their_own_lines(plain):
    text = script("open('absent')\n1 / 0\nscale(256)")
    (call,), failures = plain.rehearse(text)
    lines = text.split("\n")
    assert lines[call.args_at.line - 1] == "scale(256)"
    assert [lines[failure.position.line - 1] for failure in failures.values()] == ["open('absent')"]


@pytest.mark.parametrize(
    ("driver", "mark", "value"),
    [
        ("assert False\nscale(256, 1)", "is_uncertain", True),
        ("scale(int(torch.ones(1 << 24, dtype=torch.int32)[0]), 8)", "is_uncertain", True),
        ("try:\n    scale(256, 1)\nexcept ValueError:\n    pass", "is_alternative", True),
        ("from absent import size\nscale(256, size)", "guess", 0),
    ],
)
def test_a_call_that_a_real_run_might_not_make_is_marked(plain, driver, mark, value):
    (call,), _ = plain.rehearse(script(driver, kernel("n", "n, m")))
    assert call.marks == type(call.marks)(**{mark: value})


@pytest.mark.parametrize(
    "driver",
    [
        "scale(lambda: 256)",
        "def test_one():\n    scale(lambda: 256)",
        "if __name__ == '__main__':\n    N = 256\n    scale(None)",
    ],
)
def test_a_call_that_cannot_be_written_down_is_replayed(plain, driver):
    definition = kernel("N" if "N =" in driver else "size()", "size")
    (call,), _ = plain.rehearse(script(driver, definition))
    replayed = plain.elaborate(specialization=call)
    assert call.marks.replay and replayed.unservable
    assert replayed.unit.script == "256"
