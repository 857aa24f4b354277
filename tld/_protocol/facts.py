"""Names single facts about the client's process and its GPUs, which user code may ask for.

A worker notes the name of each fact that it gives out, and the daemon looks the same names up for
the next client. So a kernel that asks for the number of SMs is shared by all ranks of a job, and
one that asks for its rank is not.
"""

from tld._protocol import fingerprints
from tld._protocol.jobs import Program
from tld._protocol.model import Device

HAS_GPU = "whether there is a GPU"
GPU_COUNT = "the number of GPUs"
CURRENT_GPU = "the index of the current GPU"
IN_PROCESS_GROUP = "whether there is a process group"
RANK = "the rank in the process group"
WORLD_SIZE = "the size of the process group"
OPTIMIZE = "Python's optimization level"
# Parts of a GPU. The third kind of part is `attribute(number)`.
PROPERTIES = "the properties"
UUID = "the UUID"

_OF_GPU = " of GPU "


def attribute(number: int) -> str:
    """Names the part of a GPU that `cudaDeviceGetAttribute` gives for this number."""
    return f"attribute {number}"


def of_gpu(part: str, index: int | None) -> str:
    """Returns the name of a fact about one GPU. Without an index, that is the current GPU."""
    return f"{part}{_OF_GPU}{'in use' if index is None else index}"


def value(program: Program, name: str) -> Device | int | str | None:
    """Returns the value that a fact has for this program, or None if it is not known."""
    gpus, group = program.gpus, program.process_group
    part, is_of_gpu, which = name.partition(_OF_GPU)
    if is_of_gpu:
        return _part_of_gpu(program, part, int(which) if which.isdigit() else gpus.current)
    return {
        HAS_GPU: program.has_gpu,
        GPU_COUNT: len(gpus.visible) or program.stated_gpu_count or None,
        CURRENT_GPU: gpus.current,
        IN_PROCESS_GROUP: group is not None,
        RANK: group and group.rank,
        WORLD_SIZE: group and group.size,
        OPTIMIZE: program.optimize,
    }.get(name)


def fingerprint(program: Program, name: str) -> str:
    return fingerprints.key_of(value(program, name))


def _part_of_gpu(program: Program, part: str, index: int) -> Device | int | str | None:
    visible = program.gpus.visible
    if not visible:  # every GPU is taken to be the stated card
        return program.device if part == PROPERTIES and program.has_gpu else None
    if index >= len(visible):
        return None
    gpu = visible[index]
    if part in (PROPERTIES, UUID):
        return gpu.device if part == PROPERTIES else gpu.uuid
    number = int(part.rpartition(" ")[2])
    return gpu.attributes[number] if 0 <= number < len(gpu.attributes) else None
