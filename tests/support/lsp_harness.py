"""Acts as an editor: pytest-lsp's client talks to a real `tld lsp`."""

import asyncio
import time
from pathlib import Path

import pytest
import pytest_lsp
from lsprotocol import types
from pygls.protocol import default_converter
from pytest_lsp.client import DEFAULT_CLIENT_FEATURES, register_lsp_features

from harness import TLD

GEMM = """\
import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def gemm(M=512, N=256, K=1024, block=64):
    steps = K // 32

    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(N // block, M // block, threads=128) as (bx, by):
            a = T.alloc_shared((block, 32), "float16")
            b = T.alloc_shared((32, block), "float16")
            acc = T.alloc_fragment((block, block), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(A[by * block, k * 32], a)
                T.copy(B[k * 32, bx * block], b)
                T.gemm(a, b, acc)
            for i, j in T.Parallel(block, block):
                acc[i, j] = acc[i, j] * 1.25
            T.copy(acc, C[by * block, bx * block])

    return main
"""


async def until(condition, what, seconds=240):
    """Returns the first true value of a condition, which may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        await asyncio.sleep(0.02)


class Editor:
    def __init__(self, workspace):
        self.workspace = workspace
        self.published = []
        self.answer = lambda actions: None
        self.client = pytest_lsp.LanguageClient(converter_factory=default_converter)

        def publish(params):
            self.published.append(params)

        def ask(params):
            return self.answer(params.actions)

        features = DEFAULT_CLIENT_FEATURES | {
            types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS: publish,
            types.WINDOW_SHOW_MESSAGE_REQUEST: ask,
            types.WORKSPACE_CODE_LENS_REFRESH: lambda params: None,
            types.WORKSPACE_INLAY_HINT_REFRESH: lambda params: None,
            "tld/status": lambda params: None,
            "tld/codeChanged": lambda params: None,
        }
        register_lsp_features(self.client, features)

    async def start(self, folders=None, encoding="utf-16", capabilities=None, **options):
        capabilities = capabilities or pytest_lsp.client_capabilities("visual-studio-code")
        capabilities.general.position_encodings = [encoding]
        await self.client.start_io(*TLD, "lsp", "--stdio", env=self.workspace.environ, cwd="/")
        self.initialized = await self.client.initialize_session(
            types.InitializeParams(
                capabilities,
                workspace_folders=[
                    types.WorkspaceFolder(folder.as_uri(), folder.name)
                    for folder in folders or [self.workspace.root]
                ],
                initialization_options={"trusted": True, "target": "sm_90a"} | options,
            )
        )
        return self

    async def stop(self):
        if self.client.capabilities:
            await self.client.shutdown_session()
            await self.client.stop()

    def open(self, name, text=None):
        """Writes the file first, if given a text."""
        path = self.workspace.root / name if text is None else self.workspace.write(name, text)
        return Buffer(self, path)

    async def request(self, method, **params):
        return await self.client.protocol.send_request_async(method, params)

    async def command(self, name, *arguments):
        params = types.ExecuteCommandParams(name, arguments=list(arguments))
        return await self.client.workspace_execute_command_async(params)

    async def settled(self):
        async def state():
            status = await self.request("tld/status")
            return status.state != "busy" and status.state

        return await until(state, "every open file is checked")

    def shown_in(self, path):
        last = [each for each in self.published if each.uri == Path(path).as_uri()][-1:]
        return list(last[0].diagnostics) if last else []


class Buffer:
    def __init__(self, editor, path):
        self.editor, self.client, self.path = editor, editor.client, path
        self.uri, self.version, self.text = path.as_uri(), 1, path.read_bytes().decode()
        self.id = types.TextDocumentIdentifier(self.uri)
        item = types.TextDocumentItem(self.uri, "python", 1, self.text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def type(self, old, new):
        assert old in self.text
        self.set(self.text.replace(old, new, 1))

    def set(self, text):
        self.text, self.version = text, self.version + 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(self.version, self.uri),
                [types.TextDocumentContentChangeWholeDocument(text)],
            )
        )

    def save(self):
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(self.id))

    def close(self):
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.id))

    def at(self, text):
        """The position of `$0` in a piece of the text, or else of its start. For ASCII lines."""
        offset = self.text.index(text.replace("$0", "")) + max(text.find("$0"), 0)
        before = self.text[:offset]
        return types.Position(before.count("\n"), len(before.rpartition("\n")[2]))

    @property
    def history(self):
        return [each for each in self.editor.published if each.uri == self.uri]

    @property
    def shown(self):
        return self.editor.shown_in(self.path)

    async def diagnostics(self):
        """Those of the present text, after every stage."""
        self.save()  # or else what is on the line under edit waits for a second
        await self.editor.settled()
        assert self.history[-1].version == self.version
        return self.shown

    async def hover(self, where):
        position = self.at(where) if isinstance(where, str) else where
        found = await self.client.text_document_hover_async(types.HoverParams(self.id, position))
        return found.contents.value if found else ""

    async def lenses(self):
        found = await self.client.text_document_code_lens_async(types.CodeLensParams(self.id))
        return {lens.command.title: lens.command for lens in found}

    async def hints(self):
        """By the text of their lines."""
        lines = self.text.split("\n")
        everything = types.Range(types.Position(0, 0), types.Position(len(lines), 0))
        params = types.InlayHintParams(self.id, everything)
        found = await self.client.text_document_inlay_hint_async(params)
        return {lines[hint.position.line].strip(): hint.label for hint in found}

    async def actions(self, where):
        place = types.Range(self.at(where), self.at(where))
        params = types.CodeActionParams(self.id, place, types.CodeActionContext([]))
        return {a.title: a for a in await self.client.text_document_code_action_async(params)}

    def apply(self, action):
        (edit,) = action.edit.changes[self.uri]
        lines, start, end = self.text.split("\n"), edit.range.start, edit.range.end
        line = lines[start.line]
        lines[start.line] = line[: start.character] + edit.new_text + line[end.character :]
        self.set("\n".join(lines))


@pytest.fixture
async def editor(workspace):
    """Not started, so that a test can choose how."""
    editor = Editor(workspace)
    yield editor
    await editor.stop()


def codes(diagnostics):
    return [each.code for each in diagnostics]
