"""Has the project's own pytest, with its configuration and plug-ins, run the chosen cases."""

import tempfile
from collections.abc import Callable
from typing import Any

import pytest

from tld_compiler.serving import process
from tld_compiler.user_code.rehearsal.cases import Agenda, Case
from tld_compiler.user_code.rehearsal.stub import Stub
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

_OPTIONS = [
    *("--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary"),
    *("-p", "no:faulthandler", "-p", "no:randomly", "-p", "no:unraisableexception"),
]
# Plug-in: the option that keeps it from starting processes or tracing every line.
_SWITCHES = {"xdist": "--numprocesses=0", "pytest_cov": "--no-cov"}
_DOUBTS = ("skip", "skipif", "xfail")


def run_tests(
    main: Callable[..., Any], files: list[str], supervisor: Supervisor, agenda: Agenda
) -> None:
    vars(pytest)["importorskip"] = _forgiving(pytest.importorskip)
    arguments = [*files, *_OPTIONS, "-o", f"cache_dir={tempfile.mkdtemp()}"]
    # The project's options may be those of a plug-in that is not installed.
    for more in ([], ["-o", "addopts=", "-o", "required_plugins="]):
        plugin = _RehearsalPlugin(supervisor, agenda)
        main([*arguments, *more], plugins=[plugin])
        if plugin.has_started:
            return


class _RehearsalPlugin:
    def __init__(self, supervisor: Supervisor, agenda: Agenda) -> None:
        self._supervisor = supervisor
        self._agenda = agenda
        self.has_started = False

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any, args: list[str]) -> Any:
        has_plugin = early_config.pluginmanager.has_plugin
        args += [option for plugin, option in _SWITCHES.items() if has_plugin(plugin)]
        return (yield from self._reporting_failure())

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Any:
        self.has_started = True
        return (yield from self._reporting_failure())

    def pytest_collectstart(self) -> None:
        process.restart_clock()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {_case_of(item): item for item in session.items}

        def run(case: Case) -> None:
            item = items[case]
            # A skipped test may still be all that calls a kernel.
            for node in item.listchain():
                node.own_markers[:] = [m for m in node.own_markers if m.name not in _DOUBTS]
            # With its module as what comes next, the fixtures that tests share stay.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.getparent(pytest.Module))

        self._agenda.go_through(list(items), run)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> None:
        if call.excinfo:
            self._supervisor.on_stumble(call.excinfo.value)

    def pytest_exception_interact(self, call: Any) -> None:
        if call.when == "collect":
            self._supervisor.on_stumble(call.excinfo.value.__cause__ or call.excinfo.value)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """The worker's own deadline needs the signal that this plug-in would take."""
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        return True

    def _reporting_failure(self) -> Any:
        try:
            return (yield)
        except Exception as error:
            self._supervisor.on_stumble(error.__cause__ or error)
            raise


def _case_of(item: pytest.Item) -> Case:
    name = item.nodeid.partition("::")[2]
    marks = (mark for mark in item.iter_markers() if mark.name in _DOUBTS)
    is_uncertain = any(mark.name == "skip" or _holds(mark) for mark in marks)
    return Case(str(item.path), name, name.partition("[")[0].partition("::")[0], is_uncertain)


def _holds(mark: pytest.Mark) -> bool:
    conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
    return not conditions or any(conditions)


def _forgiving(import_or_skip: Callable[..., Any]) -> Callable[..., Any]:
    def import_or_stub(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return import_or_skip(name, *args, **kwargs)
        except pytest.skip.Exception:
            return Stub(name)

    return import_or_stub
