"""Fixed CPU targets, whose kernels run on every host that has the target's features."""

from typing import NamedTuple


class Processor(NamedTuple):
    """What LLVM generates code for."""

    triple: str  # such as x86_64-unknown-linux-gnu
    cpu_name: str
    features: str  # such as +avx2,-avx512f


class CpuTarget(NamedTuple):
    architectures: tuple[str, ...]  # as spelled in a triple
    cpu_name: str
    features: tuple[str, ...]  # every optional feature that `cpu_name` implies


# The microarchitecture levels of the x86-64 psABI, in LLVM's names.
_V2_FEATURES = ("crc32", "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3_FEATURES = (*_V2_FEATURES, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4_FEATURES = (*_V3_FEATURES, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

CPU_TARGETS = {  # in order of preference
    "x86-64-v4": CpuTarget(("x86_64",), "x86-64-v4", _V4_FEATURES),
    "x86-64-v3": CpuTarget(("x86_64",), "x86-64-v3", _V3_FEATURES),
    "x86-64-v2": CpuTarget(("x86_64",), "x86-64-v2", _V2_FEATURES),
    "aarch64": CpuTarget(("aarch64", "arm64"), "generic", ()),
}


def find_supported_targets(host: Processor) -> dict[str, Processor]:
    """Return, by name and in order of preference, the targets whose machine code `host` can execute."""
    architecture = host.triple.partition("-")[0]
    host_features = set(host.features.split(","))
    supported_targets = {}
    for name, target in CPU_TARGETS.items():
        required_features = [f"+{feature}" for feature in target.features]
        if architecture in target.architectures and host_features.issuperset(required_features):
            supported_targets[name] = Processor(host.triple, target.cpu_name, ",".join(required_features))
    return supported_targets
