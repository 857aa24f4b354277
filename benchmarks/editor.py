"""The editor's loop, over real LSP: keystroke to diagnostics, quick edits, and hover under load."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

QUICK_EDITS = 200
HOVERS = 1000
KERNELS_IN_A_LARGE_FILE = 50

_HEADER = "import tilelang\nimport tilelang.language as T\n\n\n"
_SCALED = "acc[i, j] * alpha"


def _gemm(name: str = "gemm") -> str:
    kernels = harness.REFERENCE.read_text().split("\n\n\n")
    (text,) = (each for each in kernels if "def gemm(" in each)
    return text.replace("def gemm(", f"def {name}(") + "\n\n\n"


class Editor:
    def __init__(self, root: Path) -> None:
        from pygls.client import JsonRPCClient

        self.root = root
        self.client = JsonRPCClient()
        self.client.feature("textDocument/publishDiagnostics")(lambda params: self._note(params))
        for method in ("tld/status", "tld/codeChanged"):
            self.client.feature(method)(lambda params: None)
        self._version = 0
        self._published: asyncio.Queue = asyncio.Queue()

    def _note(self, params) -> None:
        self._published.put_nowait((params, time.perf_counter()))

    async def start(self) -> None:
        await self.client.start_io(*harness.TLD, "lsp")
        options = {"trusted": True}
        await self.ask(
            "initialize",
            capabilities={},
            rootUri=self.root.as_uri(),
            initializationOptions=options,
        )
        self.tell("initialized")

    async def stop(self) -> None:
        await self.client.protocol.send_request_async("shutdown")
        self.client.protocol.notify("exit")
        await self.client.stop()

    def ask(self, method: str, **params: object):
        return self.client.protocol.send_request_async(method, params)

    def tell(self, method: str, **params: object) -> None:
        self.client.protocol.notify(method, params)

    async def open(self, name: str, text: str) -> None:
        (self.root / name).write_text(text)
        self.uri, self.text = (self.root / name).as_uri(), text
        document = {"uri": self.uri, "languageId": "python", "version": 0, "text": text}
        self.tell("textDocument/didOpen", textDocument=document)
        await self.settled()

    def with_new_constant(self) -> str:
        """Returns the text, with a constant in its last gemm that no cache has seen."""
        before, _, after = self.text.rpartition(_SCALED)
        return f"{before}acc[i, j] * {harness.new_constant()}{after}"

    def type(self, text: str = "") -> str:
        """Sends this text, or else a new constant. Returns what it has sent."""
        text = text or self.with_new_constant()
        self._version += 1
        document = {"uri": self.uri, "version": self._version}
        self.tell("textDocument/didChange", textDocument=document, contentChanges=[{"text": text}])
        return text

    async def keystroke(self) -> float:
        return await self.replace_text(self.with_new_constant())

    async def replace_text(self, text: str) -> float:
        """A text without mistakes is first published when the kernel under edit is lowered."""
        started = time.perf_counter()
        self.type(text)
        while True:
            published, at = await self._published.get()
            if published.version == self._version:
                errors = [found for found in published.diagnostics if found.severity == 1]
                assert not errors, repr(errors)
                return at - started

    async def mistake(self) -> float:
        """From a keystroke to an error of lowering that only bisection can put on a line."""
        correct, self.text = self.text, self.text.replace("bm=128", "bm=8")
        started = time.perf_counter()
        self.type()
        while True:
            published, at = await self._published.get()
            if published.version == self._version and published.diagnostics:
                break
        blamed = self.text.splitlines()[published.diagnostics[0].range.start.line]
        assert "T.gemm(" in blamed, blamed
        await self.settled()
        self.text = correct
        await self.keystrokes(0)
        return at - started

    async def settled(self) -> None:
        while (status := await self.ask("tld/status")).state == "busy":
            await asyncio.sleep(0.05)
        assert status.state == "ready", repr(status)

    async def keystrokes(self, repeats: int) -> list[float]:
        samples = []
        for _ in range(repeats + 1):
            samples.append(await self.keystroke())
            await self.settled()
        return samples[1:]


def _status() -> dict:
    return json.loads(harness.tld("status", "--json"))


def _resident_bytes() -> int:
    """Of the daemon and the language server."""
    import psutil

    servers = [each for each in psutil.Process().children() if "lsp" in each.cmdline()]
    return sum(each.memory_info().rss for each in (psutil.Process(_status()["pid"]), *servers))


def _compile_only() -> float:
    command = (sys.executable, "-m", "tilelang.tools.compile_only", "gemm.py")
    options = ("--output_file", "gemm.cu", "--target", f"cuda -arch={harness.TARGET}")
    return harness.timed(harness.run, *command, *options)


async def _quick_edits(editor: Editor) -> float:
    """The time from the last of many edits to its diagnostics."""
    before = _status()["counters"]["lowerings"]
    for _ in range(QUICK_EDITS - 1):
        editor.type()
        await asyncio.sleep(0.01)
    seconds = await editor.keystroke()
    await editor.settled()
    after = _status()
    lowerings = after["counters"]["lowerings"] - before
    assert (lowerings, after["jobs"]) == (1, {"running": 0, "queued": 0}), (lowerings, after)
    return seconds


async def _hover_under_load(editor: Editor) -> float:
    """The 99th percentile, while another client has more to lower than there are workers."""
    alphas = ", ".join(str(harness.new_constant()) for _ in range(40 * (os.cpu_count() or 1)))
    command = (*harness.TLD, "check", "gemm.py", "--arg", f"alpha=sweep({alphas})")
    line = editor.text[: editor.text.index("T.gemm(")].count("\n")
    place = {"textDocument": {"uri": editor.uri}, "position": {"line": line, "character": 19}}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as load:
        try:
            while not _status()["jobs"]["queued"]:
                assert load.poll() is None, "the load ended early"
            editor.type()
            samples = []
            for _ in range(HOVERS):
                started = time.perf_counter()
                assert await editor.ask("textDocument/hover", **place)
                samples.append(time.perf_counter() - started)
                await asyncio.sleep(0.002)
            assert _status()["jobs"]["queued"], "the workers were not busy to the end"
        finally:
            load.terminate()
    await editor.settled()
    return statistics.quantiles(samples, n=100)[-1]


def _one_lowering() -> float:
    """Stock TileLang's, in a process that has lowered before."""
    script = f"""
import time, tilelang, tvm, gemm
target = tvm.target.Target({{"kind": "cuda", "arch": "{harness.TARGET}"}})
for alpha in (2.0, 3.0):
    func = gemm.gemm.get_tir(alpha=alpha)
    started = time.perf_counter()
    with tvm.transform.PassContext(opt_level=3), target:
        tilelang.lower(func, target=target, enable_device_compile=False)
print(time.perf_counter() - started)
"""
    return float(harness.run(sys.executable, "-c", script).split()[-1])


async def _rows(root: Path, repeats: int) -> list[Row]:
    editor = Editor(root)
    await editor.start()
    try:
        await editor.open("gemm.py", _HEADER + _gemm())
        alone = await editor.keystrokes(repeats)
        fresh = [_compile_only() for _ in range(repeats)]
        mistakes = [await editor.mistake() for _ in range(repeats)]

        await _quick_edits(editor)  # the first round fills buffers that are then reused
        resident = _resident_bytes()
        last = [await _quick_edits(editor) for _ in range(repeats)]
        grown = _resident_bytes()
        print(
            f"editor: each {QUICK_EDITS} quick edits made one lowering; the daemon and the server "
            f"had {resident / 2**20:.1f} MiB, then {grown / 2**20:.1f} MiB after "
            f"{QUICK_EDITS * repeats} more",
            file=sys.stderr,
        )

        hovers = [await _hover_under_load(editor) for _ in range(repeats)]
        lowering = [_one_lowering() for _ in range(repeats)]

        names = [f"gemm_{number}" for number in range(KERNELS_IN_A_LARGE_FILE)]
        await editor.open("many.py", _HEADER + "".join(map(_gemm, names)))
        among = await editor.keystrokes(repeats)
    finally:
        await editor.stop()
    keystroke, one = "Keystroke to lowering diagnostics, gemm", "one keystroke, alone in its file"
    peer = "a fresh `tilelang.tools.compile_only`"
    return [
        Row(keystroke, peer, alone, fresh),
        Row("Keystroke to a located lowering error", peer, mistakes, fresh),
        Row(f"{keystroke} among {KERNELS_IN_A_LARGE_FILE}", one, among, alone, as_cost=True),
        Row(f"The last of {QUICK_EDITS} quick edits", one, last, alone, as_cost=True),
        Row("Hover, 99th percentile, workers busy", "one lowering", hovers, lowering, as_cost=True),
    ]


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace() as root:
        yield from asyncio.run(_rows(root, repeats))
