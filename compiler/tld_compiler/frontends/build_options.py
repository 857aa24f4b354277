"""Checks the build options that mean the same to every frontend."""

import difflib
import shlex
from typing import Any

from tld._errors import is_machine_failure
from tld_compiler.frontends.interface import BadRequest


def check_pass_configs(configs: dict[str, Any]) -> None:
    """Raises BadRequest for a pass config that is unknown or has a bad value."""
    from tvm.ir.transform import PassContext  # whichever TVM the frontend has loaded

    known = [str(name) for name in PassContext.list_configs()]
    for name, value in configs.items():
        if name not in known:
            # TileLang's enum spells `tl.some_name` as `TL_SOME_NAME`.
            spellings = {option.lower().replace(".", "_"): option for option in known}
            spelt = str(name).lower().replace(".", "_")
            nearest = difflib.get_close_matches(spelt, spellings, n=1)
            hint = f"; did you mean `{spellings[nearest[0]]}`?" if nearest else ""
            raise BadRequest("bad-option", f"unknown pass config `{name}`{hint}")
        try:
            PassContext(config={name: value})
        except Exception as error:
            if is_machine_failure(error):
                raise
            raise BadRequest(
                "bad-option", f"the pass config `{name}` cannot be {value!r}"
            ) from None


def flag_tokens(flags: Any) -> list[str]:
    """Splits compile flags, given as one string or as several, as a shell would."""
    given = [flags] if isinstance(flags, str) else flags or []
    try:
        return [token for flag in given for token in shlex.split(str(flag))]
    except ValueError as error:
        raise BadRequest(
            "bad-option", f"cannot read the compile flags {flags!r}: {error}"
        ) from None


def output_indices(out_idx: Any, count: int) -> list[int]:
    """Returns `out_idx` as a list of non-negative indices into `count` parameters."""
    if out_idx is None:
        return []
    given = [out_idx] if isinstance(out_idx, int) else list(out_idx)
    indices = [int(index) % count for index in given if -count <= int(index) < count]
    if len(set(indices)) != len(given):
        raise BadRequest(
            "bad-option", f"out_idx={out_idx} does not fit a kernel of {count} parameters"
        )
    return indices
