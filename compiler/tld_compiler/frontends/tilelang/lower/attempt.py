"""Runs the pipeline once over a numbered function, and keeps what was seen on the way."""

import contextlib
import functools
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tld._errors import is_machine_failure
from tld._protocol.jobs import CompilerWarning, Unit
from tld_compiler.frontends.tilelang.ir.site_recovery import SiteRecovery, carry_over
from tld_compiler.frontends.tilelang.ir.tree import Tree
from tld_compiler.frontends.tilelang.private import builder, pipeline
from tld_compiler.frontends.tilelang.private.versions import directives
from tld_compiler.serving import process


class Attempt:
    """Holds one lowering's input, its result or error, and the modules after some of its passes."""

    def __init__(self, unit: Unit, func: Any, configs: dict[str, Any]) -> None:
        self.unit = unit
        self.func = func
        self.configs = configs
        self.written = Tree(func)
        self.result: pipeline.PipelineResult | None = None
        self.error: Exception | None = None
        self.step = pipeline.FIRST_STEP  # the pass under way, or else the last one that ran
        self.output = ""  # what the native code printed
        self.warnings: list[CompilerWarning] = []  # from TileLang's Python
        self.laid_out: Tree | None = None
        self.internal_errors: list[str] = []  # tracebacks of tld's own, for the log
        self._modules: dict[str, Any] = {}
        self._site_recovery = SiteRecovery(self.written)

    def run(self) -> "Attempt":
        """Lowers the function, and keeps an error in `error` instead of raising it."""
        unit, watcher = self.unit, pipeline.watcher(self._before, self._after)
        with (
            builder.unobserved(),
            _captured_stderr() as printed,
            _collecting_warnings(self.warnings),
        ):
            try:
                self.result = pipeline.lower(
                    self.func, unit.target, unit.out_idx, self.configs, [watcher]
                )
            except Exception as error:
                self.error = error
            self.output = printed()
        return self

    def after(self, name: str) -> list[Tree]:
        """Returns the functions as a pass in `pipeline.KEPT` left them, if that pass ran."""
        return self._restored(self._modules[name]) if name in self._modules else []

    @functools.cached_property
    def furthest(self) -> list[Tree]:
        """Returns the device functions, or after a failure those with tile operations lowered."""
        return (
            self._restored(self.result.device_ir) if self.result else self.after(pipeline.TILE_OPS)
        )

    def _before(self, name: str, module: Any) -> None:
        self.step = name
        process.note_step(name)
        if name == pipeline.LAYOUTS:  # so that its errors can name a site
            self._restored(module)

    def _after(self, name: str, module: Any) -> None:
        # Each of these is the last chance before the statements change beyond recognition.
        if name == pipeline.LAYOUTS:
            self.laid_out = next(iter(self._restored(module)), None)
        elif name in pipeline.KEPT:
            self._modules[name] = module
            if name == pipeline.TILE_OPS and not directives.are_built_in() and self.laid_out:
                carry_over(self.laid_out, Tree(next(iter(module.functions.values()))))
                self._restored(module)
        elif name == pipeline.DEVICE_CODE:
            self._restored(module)

    def _restored(self, module: Any) -> list[Tree]:
        """Restores the sites in a module's functions, and returns their trees."""
        try:
            return [self._site_recovery.restore(func) for func in module.functions.values()]
        except Exception as error:  # if raised, it would be reported as the kernel's fault
            if is_machine_failure(error):
                raise
            self.internal_errors.append(traceback.format_exc())
            return []


@contextlib.contextmanager
def _captured_stderr() -> Iterator[Callable[[], str]]:
    saved, capture = os.dup(2), os.memfd_create("stderr")
    os.dup2(capture, 2)
    try:
        yield lambda: os.pread(capture, 1 << 20, 0).decode(errors="replace")
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(capture)


@contextlib.contextmanager
def _collecting_warnings(collected: list[CompilerWarning]) -> Iterator[None]:
    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            collected.append(CompilerWarning(record.name, record.getMessage()))

    handler, logger = Collector(logging.WARNING), logging.getLogger("tilelang")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
    finally:
        logger.removeHandler(handler)
    collected += [CompilerWarning(one.category.__name__, str(one.message)) for one in caught]
