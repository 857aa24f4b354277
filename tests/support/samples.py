"""Writes small kernels, in which `# <- code` marks each line that must get that diagnostic."""

import re
import textwrap

VECTORS = 'x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32")'


def kernel(body, launch="1, threads=128", above="", parameters=VECTORS, name="sample", jit=""):
    return (
        f"{textwrap.dedent(above)}\n\n@tilelang.jit{jit}\ndef {name}(size=1):\n"
        f"    @T.prim_func\n    def main({parameters}):\n"
        f"        with T.Kernel({launch}) as bx:\n            tx = T.get_thread_binding()\n"
        f"{textwrap.indent(textwrap.dedent(body).strip(), ' ' * 12)}\n\n    return main\n"
    )


def marks_in(text):
    lines = enumerate(text.split("\n"), 1)
    return [(number, mark[1]) for number, line in lines if (mark := re.search("# <- (.*)", line))]


def by_file(report):
    found = {}
    for each in report["diagnostics"]:
        found.setdefault(each["file"].rpartition("/")[2], []).append(each)
    return found
