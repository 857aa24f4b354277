"""This module builds the kernels for `tld bench` and `tld profile`, and keeps their profiles."""

from tld._daemon.app import Daemon
from tld._daemon.base.scope import Requester
from tld._daemon.handlers.build import build_one_kernel
from tld._daemon.handlers.routes import handles
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError
from tld._protocol.benching import BenchCandidate, BuildCandidates, CandidatesBuilt, KeepProfile
from tld._protocol.model import Diagnostic, Stage
from tld._protocol.requests import Done


@handles(BuildCandidates)
async def build_candidates(
    daemon: Daemon, request: BuildCandidates, exchange: Exchange
) -> CandidatesBuilt:
    """Sends a library for each specialization, except those whose dry run finds a deadlock."""
    outcomes, diagnostics = await build_one_kernel(daemon, request.selection, Stage.LINK)
    for outcome in outcomes:
        if outcome.status == "unspecialized":
            name = outcome.kernel.name
            raise UsageError(f"tld has no arguments for `{name}`; give them with --arg NAME=EXPR")
        if outcome.library:
            scope = daemon.scopes.at(outcome.source.path, Requester(request.selection.context))
            await daemon.builder.dry_run(scope, outcome)
            if hangs := [found for found in outcome.diagnostics if found.code == "deadlock"]:
                diagnostics += [_refusal(found) for found in hangs]
                continue
            sass = await daemon.machine_code.sass(scope, outcome) if request.with_sass else None
            daemon.count_request(outcome.status == "cached")
            fetched = outcome.fetched()._replace(diagnostics=[])
            exchange.send(
                BenchCandidate(
                    outcome.report(), outcome.kernel.line, fetched, outcome.elaborated.sites, sass
                )
            )
    return CandidatesBuilt(diagnostics)


@handles(KeepProfile)
async def keep_profile(daemon: Daemon, request: KeepProfile, exchange: Exchange) -> Done:
    daemon.machine_code.keep_profile(request.key, request.profile)
    for editor in daemon.editors:
        editor.check_again(request.file)
    return Done()


def _refusal(deadlock: Diagnostic) -> Diagnostic:
    note = "tld does not launch it, since it would hold the GPU; `# tld: ignore[deadlock]` lets it"
    return deadlock._replace(severity="error", notes=[*deadlock.notes, note])
