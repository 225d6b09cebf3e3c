"""Reads what the compiler generated for a launch: resources, occupancy and instructions."""

import dataclasses
import functools
import hashlib
import re
from typing import Any

from kernelhone.evidence import Compiled, Device, Launch
from kernelhone.kernels.ir.cost_model import count_work
from kernelhone.sandbox.protocol import Artifact, CompiledLaunch

_REGISTER_GRANULE = 8
_AMD_BYTES = {"byte": 1, "short": 2, "dword": 4}
_INSTRUCTIONS = {
    "matrix_instructions": r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma|v_wmma)",
    "async_copies": r"\bcp\.async\.(?:ca|cg|bulk\.tensor)",
    "barriers": r"\b(?:bar\.sync|barrier\.sync|s_barrier)",
    "atomics": r"\b(?:atom\.|red\.(?:global|gpu|relaxed)|global_atomic|buffer_atomic)",
    "eviction_hints": r"\b(?:ld|st)\.global\S*::evict_(?:first|last)",
}
_SASS = {
    "sass_instructions": r"[A-Z]",
    "sass_matrix_instructions": r"[HIQDB]G?MMA|UTC\w*MMA",
    "sass_async_copies": r"LDGSTS|UTMALDG|UTMASTG|UBLKCP",
    "sass_spills": r"(LDL|STL)\b",
    "sass_barriers": r"BAR\b",
    "sass_atomics": r"(ATOMG?|REDG?)\b",
}


def read_sass(listing: str) -> dict[str, int]:
    """Counts what ptxas really emitted, which may split the PTX's vectors and add spills of its own."""
    opcodes = [
        opcode for opcode in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", listing) if opcode != "NOP"
    ]
    if not opcodes:
        return {}
    accesses = [opcode for opcode in opcodes if re.match(r"(LDG|STG)\b", opcode)]
    widths = [re.search(r"\.[US]?(8|16|64|128|256)\b", access) for access in accesses]
    counts = {name: len([opcode for opcode in opcodes if re.match(pattern, opcode)]) for name, pattern in _SASS.items()}
    return counts | {"sass_vector_bytes": max((int(width[1]) // 8 if width else 4 for width in widths), default=0)}


def resident_programs(artifact: Artifact, device: Device) -> int:
    """How many programs of this kernel one SM can hold at a time."""
    threads = artifact.num_warps * device.warp_size
    registers = -(-(artifact.registers or 1) // _REGISTER_GRANULE) * _REGISTER_GRANULE
    return max(
        1,
        min(
            device.programs_per_sm,
            device.threads_per_sm // threads,
            device.registers_per_sm // (registers * threads),
            device.shared_bytes_per_sm // max(1, artifact.shared_bytes + device.reserved_shared_bytes),
        ),
    )


def _vector_bytes(assembly: str) -> int:
    """The width of the widest access to global memory, in PTX or in AMD's assembly."""
    accesses = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", assembly)
    widths = [int(count or 1) * int(bits) // 8 for count, bits in accesses]
    on_amd = re.findall(r"\b(?:global|buffer)_(?:load|store)_[su]?(byte|short|dword)(?:x(\d))?", assembly)
    return max([*widths, *(_AMD_BYTES[unit] * int(count or 1) for unit, count in on_amd)], default=0)


@functools.lru_cache(maxsize=256)
def code_digest(assembly: str) -> str:
    """A hash of the instructions alone, since comments, labels and line tables change when a comment moves."""
    code = re.split(r"\n\s*\.section\s+\.(?:debug|rodata)", assembly)[0]
    comment = r";.*" if ".amdgcn_target" in code else r"//.*"
    lines = (re.sub(comment, "", line).strip() for line in code.splitlines())
    kept = [line for line in lines if line and not line.startswith((".loc", ".file", "$L__tmp", "$L__func", ".Ltmp"))]
    name = re.search(r"\.(?:entry|globl)\s+(\w+)", code)
    return hashlib.sha256("\n".join(kept).replace(name[1] if name else "\0", "").encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def _counts(assembly: str) -> dict[str, Any]:
    """A loop on the host may launch the same code hundreds of times in one call."""
    counts = {name: len(re.findall(pattern, assembly)) for name, pattern in _INSTRUCTIONS.items()}
    return counts | {"vector_bytes": _vector_bytes(assembly)}


def describe(reported: CompiledLaunch, device: Device) -> Launch:
    """The launch that a worker reported, with what its compiled code says about it."""
    launch, artifact = Launch(**reported.model_dump(include=set(Launch.model_fields))), reported.artifact
    if artifact is None:
        return launch
    resident = resident_programs(artifact, device)
    programs_per_sm = min(resident, launch.programs / device.sm_count)
    launch.compiled = Compiled(
        **artifact.model_dump(exclude={"ttir", "assembly", "ttgir", "sass"}),
        layout_conversions=artifact.ttgir.count("ttg.convert_layout"),
        sass=read_sass(artifact.sass),
        resident_programs=resident,
        occupancy=programs_per_sm * artifact.num_warps * device.warp_size / device.threads_per_sm,
        code_sha256=code_digest(artifact.assembly),
        **_counts(artifact.assembly),
        **dataclasses.asdict(count_work(artifact.ttir, launch)),
    )
    return launch
