"""Gives targets one canonical spelling, and knows the usual GPU of each."""

import json
import re

from tld._protocol.model import Device

DEFAULT = "sm_90a"
CPU = "c"

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30
_CARDS = {
    70: Device("Tesla V100-SXM2-32GB", 7, 0, 80, 96 * _KIB, 96 * _KIB, 2048, 32 * _GIB, 6 * _MIB),
    75: Device("Tesla T4", 7, 5, 40, 64 * _KIB, 64 * _KIB, 1024, 16 * _GIB, 4 * _MIB),
    80: Device("NVIDIA A100", 8, 0, 108, 163 * _KIB, 164 * _KIB, 2048, 80 * _GIB, 40 * _MIB),
    86: Device("NVIDIA A10", 8, 6, 72, 99 * _KIB, 100 * _KIB, 1536, 24 * _GIB, 6 * _MIB),
    87: Device("Orin", 8, 7, 16, 163 * _KIB, 164 * _KIB, 1536, 64 * _GIB, 4 * _MIB),
    # It has no usual card, and gets the sizes of sm_86.
    88: Device("NVIDIA sm_88", 8, 8, 72, 99 * _KIB, 100 * _KIB, 1536, 24 * _GIB, 6 * _MIB),
    89: Device("NVIDIA L40S", 8, 9, 142, 99 * _KIB, 100 * _KIB, 1536, 48 * _GIB, 96 * _MIB),
    90: Device("NVIDIA H100", 9, 0, 132, 227 * _KIB, 228 * _KIB, 2048, 80 * _GIB, 50 * _MIB),
    100: Device("NVIDIA B200", 10, 0, 148, 227 * _KIB, 228 * _KIB, 2048, 180 * _GIB, 126 * _MIB),
    103: Device("NVIDIA B300", 10, 3, 148, 227 * _KIB, 228 * _KIB, 2048, 270 * _GIB, 126 * _MIB),
    110: Device("NVIDIA Thor", 11, 0, 20, 227 * _KIB, 228 * _KIB, 1536, 128 * _GIB, 32 * _MIB),
    120: Device("GeForce RTX 5090", 12, 0, 170, 99 * _KIB, 100 * _KIB, 1536, 32 * _GIB, 96 * _MIB),
    121: Device("NVIDIA GB10", 12, 1, 48, 99 * _KIB, 100 * _KIB, 1536, 128 * _GIB, 24 * _MIB),
}
_ARCH = re.compile(r"sm[_-]?(\d{2,3})([af]?)")
_MENTION = re.compile(r"(?<![a-z])sm[_-]?(\d{2,3})(?!\d)|(?:compute|capability)\D{0,20}(\d+)\.(\d)")
_GENERATIONS = {"blackwell": 100, "hopper": 90, "ampere": 80}
# TileLang fills these in by itself, so they do not tell two targets apart.
_IMPLIED: dict[str, list[object]] = {
    "tag": [""],
    "keys": [["cuda", "gpu"], ["cpu"]],
    "max_num_threads": [1024],
    "thread_warp_size": [32],
    "host": [{"kind": "c", "tag": "", "keys": ["cpu"]}],
}


class TargetError(ValueError):
    """A target is malformed, or is not one that tld builds for."""


def canonical(target: object) -> str | None:
    """Returns `sm_90a` and the like, `c`, or JSON. None means that the choice is left open."""
    if isinstance(target, dict):
        return _from_config(target)
    text = str(target).strip()
    if text.startswith("{"):
        try:
            return _from_config(json.loads(text))
        except json.JSONDecodeError as error:
            raise TargetError(f"the target {text} is not valid JSON: {error}") from None
    text = text.lower().removeprefix("cuda -arch=")
    if target is None or text in ("auto", "cuda"):
        return None
    return CPU if text == CPU else _architecture(text)


def config(target: str) -> dict[str, object]:
    """Returns a canonical target in the form that TVM takes."""
    if target.startswith("{"):
        return dict(json.loads(target))
    return {"kind": CPU} if target == CPU else {"kind": "cuda", "arch": target}


def architecture(target: str) -> str | None:
    """Returns `sm_90a` and the like, or None for the CPU."""
    arch = config(target).get("arch")
    return None if arch is None else str(arch)


def usual_card(target: str) -> Device:
    """Returns a typical GPU for a target.

    An unknown one gets the sizes of the nearest older GPU.
    """
    number = int((architecture(target) or DEFAULT).removeprefix("sm_").rstrip("af"))
    nearest = max((known for known in _CARDS if known <= number), default=min(_CARDS))
    return _CARDS[nearest]._replace(major=number // 10, minor=number % 10)


def of_device(device: Device) -> str:
    """Returns the target that uses all of a GPU's instructions."""
    return f"sm_{device.major}{device.minor}{'a' if device.major >= 9 else ''}"


def named_in(text: str) -> str | None:
    """Returns the first GPU that a path or a message names, as `sm100` and "Blackwell" do."""
    text = text.lower()
    numbers = [int("".join(groups)) for groups in _MENTION.findall(text)]
    generations = re.findall("|".join(_GENERATIONS), text)
    numbers += [_GENERATIONS[generation] for generation in generations]
    return next((of_device(_CARDS[number]) for number in numbers if number in _CARDS), None)


def _architecture(text: str) -> str:
    match = _ARCH.fullmatch(text.lower())
    if match and int(match[1]) in _CARDS and (not match[2] or int(match[1]) >= 90):
        return f"sm_{match[1]}{match[2]}"
    known = ", ".join(of_device(card) for card in _CARDS.values())
    raise TargetError(f"unknown target `{text}`; use {known}, c, or TileLang's JSON form")


def _from_config(given: dict[str, object]) -> str | None:
    fields = {name: value for name, value in given.items() if value not in _IMPLIED.get(name, [])}
    if fields in ({"kind": CPU}, {"kind": "cuda"}):
        return canonical(fields["kind"])
    if fields.get("kind") != "cuda" or "arch" not in fields or "keys" in fields:
        raise TargetError(
            f"unknown target {json.dumps(given, default=str)}; "
            'tld builds for {"kind": "cuda", "arch": ...} and for c'
        )
    arch = fields["arch"] = _architecture(str(fields["arch"]))
    return arch if len(fields) == 2 else json.dumps(fields, sort_keys=True, default=str)
