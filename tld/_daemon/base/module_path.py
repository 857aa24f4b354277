"""This module works out where modules are searched for, without starting an interpreter."""

import glob
import itertools
import os
import re
from typing import NamedTuple

from tld import _paths
from tld._daemon.base.scope import Scope
from tld._source.addresses import folders_for, module_of
from tld._source.discovery import SourceFile

_STANDARD_LIBRARY = re.compile(r"/python3\.?\d+t?(?:\.zip)?$")


class ImportPath(NamedTuple):
    """Lists a worker's module folders.

    The worker searches `project`, then `leading`, then its interpreter's own, then `trailing`.
    """

    module: str  # the name under which the file is imported
    project: list[str]
    leading: list[str]
    trailing: list[str]


def for_import(scope: Scope, source: SourceFile) -> ImportPath:
    """Returns the module name and the folders with which a worker is to import a kernel file."""
    module, root = module_of(source.path, source.outline.depth)
    is_installed = _paths.is_installed(source.path)
    # An installed package is found where it is, without putting its neighbours first.
    project = [
        folder
        for folder in dict.fromkeys([root, *_project_folders(scope)])
        if _paths.installation_of(folder) != folder and os.path.isdir(folder)
    ]
    clients = scope.context.search_path
    leading = list(itertools.takewhile(_is_added_by_client, clients))
    nearby = [root] if is_installed else folders_for(source.path, source.outline.imports)
    if not is_installed and (real := os.path.realpath(source.path)) != source.path:
        # `python link.py` searches the folder of the link's target.
        nearby += folders_for(real, source.outline.imports)
    return ImportPath(module, project, leading, [*clients[len(leading) :], *nearby])


def for_addresses(scope: Scope) -> list[str]:
    """Returns the folders in which to look for the module of an address like `package.ops:gemm`."""
    stated = [folder for name in scope.settings.python for folder in _packages_of(scope, name)]
    return [scope.context.cwd, *_project_folders(scope), *scope.context.search_path, *stated]


def for_runtime(scope: Scope, frontend: str) -> list[str]:
    """Returns the folders in which to look for the packages that an archived library needs."""
    return [*_packages_of(scope, frontend), *scope.context.search_path]


def _project_folders(scope: Scope) -> list[str]:
    return [scope.settings.root, f"{scope.settings.root}/src"]


def _is_added_by_client(folder: str) -> bool:
    return not _paths.is_installed(folder) and not _STANDARD_LIBRARY.search(folder)


def _packages_of(scope: Scope, frontend: str) -> list[str]:
    """Returns the `site-packages` of the interpreter that the settings name for a frontend."""
    if frontend not in scope.settings.python:
        return []
    prefix = os.path.dirname(os.path.dirname(scope.python(frontend)))
    return glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages")
