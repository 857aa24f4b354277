"""This module checks whether all that a run of user code looked at is still as it was."""

import os

from tld._daemon.base.files import Files
from tld._protocol import facts, fingerprints
from tld._protocol.jobs import EVERY_MODULE, Inputs, Program


def is_fresh(
    inputs: Inputs, program: Program, files: Files, verified: set[tuple[str, str]] | None
) -> bool:
    """Tells whether running `program` now would see the same inputs.

    `verified` has the files that this command has already found unchanged, and gains those that are
    checked here.
    """
    read = inputs.files | inputs.toolchain_files
    unverified = dict(read.items() - verified) if verified else read
    holds = (
        not inputs.unkeyed
        and not changed_variables(inputs, program)
        and not changed_surroundings(inputs, program)
        and not changed_facts(inputs, program)
        and _finds_same_modules(inputs, program)
        and files.changed(unverified, program.overlays) is None
    )
    if holds and verified is not None:
        verified.update(unverified.items())
    return holds


def changed_variables(inputs: Inputs, program: Program) -> list[str]:
    return [
        name
        for name, known in inputs.environ.items()
        if fingerprints.of_variable(program.environ.get(name)) != known
    ]


def changed_surroundings(inputs: Inputs, program: Program) -> list[str]:
    """Names the fields of `program`, such as `cwd`, that the run read and that differ now.

    Archives of the first release also name `extra_path`, which never mattered and is ignored.
    """
    return [
        name
        for name, known in inputs.surroundings.items()
        if name in Program._fields and fingerprints.key_of(getattr(program, name)) != known
    ]


def changed_facts(inputs: Inputs, program: Program) -> list[str]:
    """Names the facts about the GPUs or the process group that the run read and that differ now."""
    return [
        name for name, known in inputs.facts.items() if facts.fingerprint(program, name) != known
    ]


def _finds_same_modules(inputs: Inputs, program: Program) -> bool:
    """Tells whether the imports would find the same modules on the program's module path.

    Each script has a module path of its own, but most of its folders supply none of the imports.
    """
    paths = [
        (inputs.leading_path, program.leading_path),
        (inputs.trailing_path, program.trailing_path),
    ]
    if not inputs.imports or all(then == now for then, now in paths):
        return True
    return EVERY_MODULE not in inputs.imports and all(
        _folders_with(then, inputs.imports) == _folders_with(now, inputs.imports)
        for then, now in paths
    )


def _folders_with(folders: list[str], modules: list[str]) -> list[str]:
    """Returns the folders that may supply one of the modules."""
    return [folder for folder in folders if _may_hold(folder, modules)]


def _may_hold(folder: str, modules: list[str]) -> bool:
    try:
        names = {name.partition(".")[0] for name in os.listdir(folder)}
    except OSError:
        return os.path.exists(folder)  # a zip file
    return not names.isdisjoint(modules)
