"""Makes hovers, which show what a statement became, and what a buffer, a name or a kernel is."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import reduce

from lsprotocol import types

from tld import _resources
from tld._protocol import targets
from tld._protocol.benching import Cost
from tld._protocol.jobs import BufferFacts
from tld._protocol.model import Launch, Stage
from tld._rendering import arguments, counted
from tld_lsp.documents import Document, Documents
from tld_lsp.features import markdown
from tld_lsp.features.lookup import SourceStatement, statement_at

_MAX_LINES = 12
_MAP_ROWS, _MAP_COLUMNS = 10, 16
_WORD = re.compile(r"[^\W\d]\w*")
_KEYWORD_ARGUMENT = re.compile(r"=(?!=)")
_HEAD = re.compile(r"\s*(@|def\b)")
_SOURCES = {
    "directive": "from a directive",
    "settings": "from the settings",
    "recorded": "from a recorded call",
    "rehearsal": "from a rehearsed call",
    "defaults": "from the defaults",
    "guess": "guessed",
}


def hover(
    documents: Documents, document: Document, position: types.Position
) -> tuple[str, types.Range] | None:
    """Returns the hover's Markdown, and the range that it is about."""
    text, line = document.text, position.line + 1
    here = statement_at(documents, document, line)
    if here is None or not here.lines or text.line(line).strip()[:1] in ("", "#"):
        return None
    is_head = bool(_HEAD.match(here.shown.texts[document.path].line(here.lines[0])))
    word = _name_at(text.line(line), documents.offset(text, position), is_head)
    sections = list(_about_name(here, word[0])) if word else []
    place = documents.lines(text, line, line)
    if word and sections:
        start, end = (documents.position(text, line, at + 1) for at in word.span())
        place = types.Range(start, end)
    launches = _launches(here)
    if started := [launch for launch in launches if launch.site in here.sites]:
        sections += _about_kernel(here, started)
    elif not is_head:
        sections += _about_statement(here)
    elif not sections and here.shown.view.report.file == document.path:
        sections += _about_kernel(here, launches)
    if not sections:
        return None
    if here.staleness:
        sections.insert(0, f"*{here.staleness}*")
    return "\n\n".join(sections), place


def _name_at(line: str, offset: int, is_head: bool) -> re.Match[str] | None:
    """Returns the name at an offset, unless it is an attribute or a keyword argument's name."""
    word = next(
        (match for match in _WORD.finditer(line) if match.start() <= offset < match.end()), None
    )
    if word is None:
        return None
    before = line[: word.start()].rstrip()
    is_keyword = _KEYWORD_ARGUMENT.match(line, word.end()) and before.endswith(("(", ","))
    return None if before.endswith(".") or (is_keyword and not is_head) else word


def _launches(here: SourceStatement) -> list[Launch]:
    return (here.kernel.report or here.shown.view.report).launches


def _about_name(here: SourceStatement, name: str) -> Iterator[str]:
    view = here.shown.view
    macro = here.shown.texts[here.document.path].macro_at(here.lines[0])
    values = view.names if macro else view.report.args | view.names
    if buffer := _buffer_named(here, name):
        yield from _about_buffer(buffer)
    elif value := values.get(f"{macro}.{name}" if macro else name):
        yield markdown.block(f"{name} = {value}", "python", _MAX_LINES)


def _buffer_named(here: SourceStatement, name: str) -> BufferFacts | None:
    """Returns the buffer of this name that was allocated last before the statement."""
    sites = here.shown.view.sites

    def rank(buffer: BufferFacts) -> tuple[bool, int]:
        site = sites[buffer.site - 1] if 0 < buffer.site <= len(sites) else None
        if site and site.file == here.document.path and site.line <= here.lines[-1]:
            return True, site.line
        return False, 0

    named = (buffer for buffer in here.shown.code.facts.buffers if buffer.name == name)
    return max(named, key=rank, default=None)


def _about_buffer(buffer: BufferFacts) -> Iterator[str]:
    kind = f"{buffer.name}: {buffer.dtype}[{', '.join(buffer.shape)}]"
    parts = (markdown.code(kind), f"in {markdown.code(buffer.scope)}", _resources.footprint(buffer))
    yield " · ".join(filter(None, parts))
    if buffer.layout:
        yield "**Layout**\n" + markdown.block(buffer.layout, "python", _MAX_LINES)
    if buffer.thread_map:
        corner = [row[:_MAP_COLUMNS] for row in buffer.thread_map[:_MAP_ROWS]]
        width = max((len(str(thread)) for row in corner for thread in row), default=1)
        rows = "\n".join(" ".join(f"{thread:{width}}" for thread in row) for row in corner)
        title = "**Thread map** (the thread of each element, from the top left)"
        yield f"{title}\n{markdown.block(rows, 'text', _MAP_ROWS)}"


def _about_statement(here: SourceStatement) -> Iterator[str]:
    statements, code = here.statements(), here.shown.code
    chosen = dict.fromkeys(name for statement in statements for name in statement.instructions)
    if chosen:
        yield "**Instructions** " + ", ".join(map(markdown.code, chosen))
    if profile := here.kernel.profile:
        sites = here.sites_within()
        cost = reduce(Cost.plus, (one for site, one in profile.costs if site in sites), Cost())
        if cost.samples:
            share = f"{cost.samples / profile.samples:.1%} of the time"
            yield f"**Profile** {', '.join([share, *cost.bottlenecks()])}"
    if report := here.kernel.dry_run:
        costs = (one.in_words() for one in report.traffic if one.site in here.sites)
        if listed := "\n".join(f"- {markdown.code(cost)}" for cost in dict.fromkeys(costs)):
            yield f"**Memory**\n{listed}"
    source = code.device_source.split("\n")
    device = "\n".join(source[n] for n in here.device_lines() if source[n].strip())
    on_cpu = here.shown.view.report.target == targets.CPU
    for title, language, text in (
        ("C" if on_cpu else "CUDA", "cpp", textwrap.dedent(device)),
        ("TIR", "python", _outermost(statement.tir for statement in statements)),
        ("Lowered TIR", "python", _outermost(statement.lowered for statement in statements)),
    ):
        if text.strip():
            yield f"**{title}**\n{markdown.block(text, language, _MAX_LINES)}"


def _outermost(texts: Iterable[str]) -> str:
    """Joins printed statements, without those nested in another, as a `T.Parallel`'s loops are."""
    squeezed = {" ".join(text.split()): text.strip("\n") for text in texts}
    return "\n".join(
        text
        for key, text in squeezed.items()
        if not any(key != other and key in other for other in squeezed)
    )


def _about_kernel(here: SourceStatement, launches: list[Launch]) -> Iterator[str]:
    report = here.kernel.report or here.shown.view.report
    source = _SOURCES.get(report.args_from or "") if report.args else None
    label = " for ".join(filter(None, (arguments(report.args) or "no arguments", report.target)))
    title = f"**Kernel** {markdown.code(report.name)} with {markdown.code(label)}"
    yield title + (f", {source}" if source else "")
    for launch in launches:
        waiting = "not known" if here.kernel.through >= Stage.LINK else "compiling"
        facts = {
            "grid": markdown.code(" × ".join(launch.grid)),
            "threads": markdown.code(" × ".join(launch.block)),
            "shared memory": _resources.size(launch.shared_bytes),
            "registers": waiting if launch.registers is None else f"{launch.registers} a thread",
            "spills": waiting
            if launch.spill_bytes is None
            else _resources.size(launch.spill_bytes),
        }
        if found := _resources.occupancy(launch, report.target):
            blocks = f"{counted(found.blocks, 'block')} an SM"
            facts["occupancy"] = f"{found.percent}% ({blocks}, limited by {found.limit})"
        if len(launches) > 1:
            yield markdown.code(launch.name)
        yield "\n".join(f"- {name}: {value}" for name, value in facts.items())
    if dry_run := here.kernel.dry_run:
        uncovered = (gap.what.replace("`", "") for gap in dry_run.gaps)
        gaps = (f"\n- not covered: {markdown.code(what)}" for what in uncovered)
        yield f"**Dry run** {markdown.code(dry_run.covered or 'none')}{''.join(gaps)}"
