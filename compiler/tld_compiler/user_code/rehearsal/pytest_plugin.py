"""Runs the selected cases under the project's own pytest, with its configuration and plug-ins."""

import contextlib
import re
import tempfile
from collections.abc import Callable
from typing import Any

import pytest

from tld._protocol import targets
from tld_compiler.serving import process
from tld_compiler.user_code.rehearsal.cases import Case, RunPlan
from tld_compiler.user_code.rehearsal.stub import Stub
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

_OPTIONS = [
    *("--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary"),
    *("-p", "no:faulthandler", "-p", "no:randomly", "-p", "no:unraisableexception"),
]
# By plug-in: the option that keeps it from starting processes or tracing every line.
_SWITCHES = {"xdist": "--numprocesses=0", "pytest_cov": "--no-cov"}
_SKIP_MARKS = ("skip", "skipif", "xfail")


def run_tests(
    main: Callable[..., Any], files: list[str], supervisor: Supervisor, plan: RunPlan
) -> None:
    """Collects the files' tests with pytest's `main`, and runs the cases that `plan` selects."""
    vars(pytest)["importorskip"] = _stubbing_missing_modules(pytest.importorskip)
    supervisor.failed_check = pytest.fail.Exception
    _watch_expected_failures(supervisor)
    arguments = [*files, *_OPTIONS, "-o", f"cache_dir={tempfile.mkdtemp()}"]
    # The project's options may be those of a plug-in that is not installed.
    for more in ([], ["-o", "addopts=", "-o", "required_plugins="]):
        plugin = _RehearsalPlugin(supervisor, plan)
        main([*arguments, *more], plugins=[plugin])
        if plugin.has_started:
            return


class _RehearsalPlugin:
    """Replaces pytest's loop over the tests, and passes all failures to the supervisor."""

    def __init__(self, supervisor: Supervisor, plan: RunPlan) -> None:
        self._supervisor = supervisor
        self._plan = plan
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
            for reason in filter(targets.named_in, _reasons_to_skip(item)):
                # This tells the daemon which other GPU the test is for.
                self._supervisor.on_failure(pytest.skip.Exception(reason))
            # A skipped test may be the only caller of a kernel, so it runs anyway.
            for node in item.listchain():
                node.own_markers[:] = [m for m in node.own_markers if m.name not in _SKIP_MARKS]
            # Naming the module as the next item keeps its shared fixtures alive.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.getparent(pytest.Module))

        self._plan.run_cases(list(items), run)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> None:
        if call.excinfo:
            self._supervisor.on_failure(call.excinfo.value)

    def pytest_exception_interact(self, call: Any) -> None:
        if call.when == "collect":
            self._supervisor.on_failure(call.excinfo.value.__cause__ or call.excinfo.value)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Switches off pytest-timeout, which would take the signal of the worker's own deadline."""
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        return True

    def _reporting_failure(self) -> Any:
        try:
            return (yield)
        except Exception as error:
            self._supervisor.on_failure(error.__cause__ or error)
            raise


def _case_of(item: pytest.Item) -> Case:
    name = item.nodeid.partition("::")[2]
    marks = (mark for mark in item.iter_markers() if mark.name in _SKIP_MARKS)
    is_uncertain = any(mark.name == "skip" or _is_in_force(mark) for mark in marks)
    top_level_name = re.split(r"\[|::", name)[0]
    return Case(str(item.path), name, top_level_name, is_uncertain)


def _reasons_to_skip(item: pytest.Item) -> list[str]:
    marks = [*item.iter_markers("skip"), *filter(_is_in_force, item.iter_markers("skipif"))]
    return [str(mark.kwargs.get("reason", mark.args)) for mark in marks]


def _watch_expected_failures(supervisor: Supervisor) -> None:
    """Tells the supervisor of each `pytest.raises`, even one that reaches a test as a parameter."""
    manager: Any = type(pytest.raises(Exception))
    enter, leave = manager.__enter__, manager.__exit__
    blocks: list[contextlib.ExitStack] = []

    def entering(self: Any) -> Any:
        blocks.append(contextlib.ExitStack())
        blocks[-1].enter_context(supervisor.catching(must_fail=True))
        return enter(self)

    def leaving(self: Any, *exception: Any) -> Any:
        blocks.pop().close()
        return leave(self, *exception)

    manager.__enter__, manager.__exit__ = entering, leaving


def _is_in_force(mark: pytest.Mark) -> bool:
    """Returns whether a `skipif` or `xfail` mark has a true condition, or none."""
    conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
    return not conditions or any(conditions)


def _stubbing_missing_modules(import_or_skip: Callable[..., Any]) -> Callable[..., Any]:
    def import_or_stub(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return import_or_skip(name, *args, **kwargs)
        except pytest.skip.Exception:
            return Stub(name)

    return import_or_stub
