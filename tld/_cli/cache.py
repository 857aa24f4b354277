"""Implements `tld cache`, whose commands mostly work on the store's files without a daemon."""

import contextlib
import os
import shutil
import time
from collections import Counter
from typing import Any

import click

from tld import _home, _resources, _settings
from tld._cli import build, options, output
from tld._cli.progress import Spinner
from tld._client import connection
from tld._daemon.base.files import Files
from tld._daemon.base.scope import settings_at
from tld._errors import UsageError
from tld._protocol.jobs import Library
from tld._protocol.model import Stage
from tld._protocol.requests import (
    Build,
    GetStatus,
    NotVerified,
    RecordsWritten,
    Selection,
    Status,
    VerifyStored,
    WriteRecords,
)
from tld._rendering import counted, printable, short_path
from tld._store import archive, build_records, records_file, size_limit
from tld._store.store import LIBRARY, UNVERIFIED, Entry, Store


@click.group()
def cache() -> None:
    """Look after the store of built kernels, and export it.

    \b
    Example:
      tld cache stats
    """


@cache.command()
@options.json_option
def stats(as_json: bool) -> None:
    """Show what the store holds, and how the team cache has fared.

    \b
    Example:
      tld cache stats --json
    """
    store, imported = _store(), _imported_store()
    held, limit = list(store.entries()), _limit()
    kinds = {
        kind: _totals([entry for entry in held if entry.kind == kind])
        for kind in Counter(entry.kind for entry in held)
    }
    from_archives = _totals(list(imported.entries()))
    running = connection.connect_if_running()
    counters = running.ask(GetStatus(), Status).counters if running else {}
    remote = {name: count for name, count in counters.items() if name.startswith("remote_")}
    if as_json:
        about = {"path": store.folder, "limit": limit, **_totals(held)}
        output.print_json(about | {"kinds": kinds, "imported": from_archives, "counters": remote})
        return
    rows = {
        "store": store.folder,
        "in all": f"{_totals_in_words(_totals(held))} of {_resources.size(limit)}",
    }
    rows |= {kind: _totals_in_words(totals) for kind, totals in kinds.items()}
    if from_archives["entries"]:
        rows["imported"] = _totals_in_words(from_archives)
    if remote:
        rows["team cache"] = ", ".join(
            f"{count} {name.removeprefix('remote_').replace('_', ' ')}"
            for name, count in remote.items()
        )
    output.print_labelled(rows.items(), width=11)


@cache.command()
@options.json_option
def ls(as_json: bool) -> None:
    """List the libraries in the store, the most recently used first.

    \b
    Example:
      tld cache ls
    """
    store, imported = _store(), _imported_store()
    kernels = _kernel_names(imported) | _kernel_names(store)
    libraries: list[dict[str, Any]] = [
        {
            "key": entry.key,
            "name": library.signature.name,
            "kernel": kernels.get(entry.key, library.signature.name),
            "target": library.target,
            "bytes": entry.size,
            "used": entry.used,
            "imported": holder is imported,
            "library": holder.path(LIBRARY, entry.key),
        }
        for holder in (store, imported)
        for entry in holder.entries()
        if entry.kind == LIBRARY and (library := holder.record(LIBRARY, entry.key, Library))
    ]
    libraries.sort(key=lambda library: -library["used"])
    if as_json:
        output.print_json({"libraries": libraries})
        return
    for row in libraries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["used"]))
        kernel = f"{row['kernel']} (imported)" if row["imported"] else row["kernel"]
        line = f"{row['key'][:12]}  {used}  {_resources.size(row['bytes']):>8}  {row['target']:<7}"
        click.echo(printable(f"{line}  {kernel}"))


@cache.command()
@options.json_option
def verify(as_json: bool) -> None:
    """Check every entry against its checksum, and remove the damaged ones.

    They are rebuilt when next needed, or come back with another import. The exit status is 1 if
    any was damaged.

    \b
    Example:
      tld cache verify
    """
    sound, damaged = 0, []
    for store in (_store(), _imported_store()):
        count, faults = store.verify()
        sound += count
        damaged += [{"path": store.path(e.kind, e.key), "fault": fault} for e, fault in faults]
    if as_json:
        output.print_json({"sound": sound, "damaged": damaged})
    else:
        for found in damaged:
            click.echo(printable(f"removed {found['path']}: {found['fault']}"))
        click.echo(f"{sound} sound, {len(damaged)} damaged")
    raise SystemExit(1 if damaged else 0)


@cache.command()
@click.option("--size", metavar="SIZE", help="Such as 500MiB. The default is `cache-size`.")
@options.json_option
def prune(size: str | None, as_json: bool) -> None:
    """Remove the least recently used entries until the store fits its size.

    \b
    Example:
      tld cache prune --size 2GiB
    """
    try:
        limit = _limit() if size is None else _settings.parse_size(size)
    except ValueError as error:
        raise UsageError(f"--size {error}") from None
    _, evicted = _store().prune(limit)
    _report_removal(evicted, as_json)


@cache.command()
@click.option("--imported", is_flag=True, help="Remove what was imported from archives too.")
@options.json_option
def clear(imported: bool, as_json: bool) -> None:
    """Empty the store. Recorded specializations stay.

    \b
    Example:
      tld cache clear
    """
    removed = _store().clear()
    if imported:
        removed += _imported_store().clear()
    shutil.rmtree(f"{_home.current().header_indexes}/indexes", ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(_store().z3_answers)
    _report_removal(removed, as_json)


@cache.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
@options.json_option
def record(file: str | None, as_json: bool) -> None:
    """Write the specializations that programs have asked for to a file that is fit to commit.

    FILE is by default the `records` setting, or else tld-kernels.toml. What it holds is kept.

    \b
    Example:
      tld cache record && tld build tld-kernels.toml
    """
    request = WriteRecords(connection.current_context(), file)
    written = connection.ask(request, RecordsWritten, private_fallback=True)
    for omission in written.omitted:
        output.print_warning(records_file.omission_warning(omission))
    if as_json:
        output.print_json({"path": written.path, "added": written.added, "total": written.total})
    else:
        total = counted(written.total, "specialization")
        click.echo(f"{short_path(written.path)} has {total}, {written.added} new")


@cache.command()
@click.argument("file", metavar="ARCHIVE", type=click.Path(dir_okay=False))
@options.places_argument
@options.specialization_options
@options.json_option
def export(file: str, places: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Write built kernels to a tar archive, for a machine that cannot or must not compile.

    It takes all that has been built from sources as they now stand. With paths, addresses or
    records files, it builds those and takes only them, or fails if it cannot take them
    all. A name that ends in .gz is compressed.

    \b
    Example:
      tld cache export kernels.tar.gz tld-kernels.toml
    """
    if file.endswith((".py", ".toml")):
        raise UsageError(f"the archive's name comes first, as in: tld cache export out.tar {file}")
    store, files = _store(), Files()
    named, faults = None, {}
    if places or any(chosen.values()):
        named = _build_for_export(options.selections(places, **chosen))
    elif store.keys(UNVERIFIED):
        with Spinner("Verifying"):
            request = VerifyStored(connection.current_context(), None)
            faults = connection.ask(request, NotVerified, private_fallback=True).reasons
    exported = archive.export(store, file, named, lambda known: files.changed(known, {}), faults)
    _report_omissions(exported.omissions, status=3 if faults else 1)
    if not exported.libraries:
        raise UsageError("there is nothing to export; build first, or name what to build")
    _report_transfer("exported", exported.libraries, file, as_json)


def _build_for_export(selections: list[Selection]) -> set[tuple[str, str]]:
    """Returns the address and the key of each kernel, or exits if one of them is not built."""
    report = build.run([Build(one, Stage.LINK, purpose="file") for one in selections], "Building")
    output.print_diagnostics(report.diagnostics, err=True)
    output.exit_on_errors(report.diagnostics)
    named, omissions = set(), []
    for kernel in report.kernels:
        address = f"{kernel.file}:{kernel.name}"
        if kernel.key and kernel.code:
            named.add((address, kernel.key))
        else:
            reason = kernel.reason or "tld can check it but not build it"
            omissions.append(archive.Omission(address, reason, is_fatal=True))
    _report_omissions(omissions, status=1)
    return named


def _report_omissions(omissions: list[archive.Omission], status: int) -> None:
    """Names what an archive lacks, and exits with `status` if any of it was asked for."""
    for address, reason, is_fatal in dict.fromkeys(omissions):
        verb = "cannot export" if is_fatal else "left out"
        click.echo(printable(f"{verb} {short_path(address)}: {reason}"), err=True)
    if any(omission.is_fatal for omission in omissions):
        click.echo("no archive was written; mend those kernels, or name only the others", err=True)
        raise SystemExit(status)


@cache.command("import")
@click.argument("file", metavar="ARCHIVE", type=click.Path(dir_okay=False))
@options.json_option
def import_(file: str, as_json: bool) -> None:
    """Take in an archive from `tld cache export`. Its kernels are never evicted.

    An archive holds native code: import only those that you trust.

    \b
    Example:
      tld cache import kernels.tar.gz
    """
    _home.current().create()
    _report_transfer("imported", archive.import_into(_imported_store(), file), file, as_json)


def _report_transfer(done: str, libraries: int, file: str, as_json: bool) -> None:
    if as_json:
        output.print_json({"archive": os.path.abspath(file), "libraries": libraries})
    else:
        click.echo(f"{done} {counted(libraries, 'library', 'libraries')}")


def _store() -> Store:
    return Store(_home.current().store)


def _imported_store() -> Store:
    return build_records.imported_store(_home.current())


def _limit() -> int:
    return size_limit.limit_for(_store(), settings_at(os.getcwd()))


def _kernel_names(store: Store) -> dict[str, str]:
    """Returns `file:kernel` by library key. A library's own name is mostly just `main`."""
    return {
        record.key: f"{os.path.basename(record.file)}:{record.name}"
        for record in build_records.all_in(store)
        if record.file
    }


def _totals(held: list[Entry]) -> dict[str, int]:
    return {"entries": len(held), "bytes": sum(entry.size for entry in held)}


def _totals_in_words(totals: dict[str, int]) -> str:
    return f"{counted(totals['entries'], 'entry', 'entries')}, {_resources.size(totals['bytes'])}"


def _report_removal(removed: list[Entry], as_json: bool) -> None:
    if as_json:
        output.print_json({"removed": _totals(removed)})
    else:
        click.echo(f"removed {_totals_in_words(_totals(removed))}")
