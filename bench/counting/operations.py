"""Builds a kernel so that it counts its arithmetic while the emulator runs it.

The kernel is compiled to optimized LLVM IR. Each basic block then gets a call that reports the block's operations.
An operation is what one lane of a GPU does in one cycle: a multiply-add, a shift, a comparison or a conversion.
Apple's compiler chooses other instructions, so the count is an estimate.
"""

import ctypes
import re
from functools import cache

from tests.msl.compiler import as_runnable_cpp, build, clang, runtime

SIMPLE_INSTRUCTIONS = {
    *("add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr", "icmp", "select"),
    *("fadd", "fsub", "fmul", "fcmp", "fpext", "fptrunc", "sitofp", "uitofp", "fptosi", "fptoui"),
}
DIVISIONS = {"fdiv", "sdiv", "udiv", "srem", "urem"}
SLOW_OPERATION = 4  # a division, a function such as `exp`, or an exchange between lanes
OPERATIONS_OF_MATRIX_PRODUCT = 8 * 8 * 8 // 32
# The first pattern that matches a called function gives its cost. The stand-in for tensor operations counts its own.
CALL_COSTS = {
    "simdgroup_multiply_accumulate": OPERATIONS_OF_MATRIX_PRODUCT,
    r"^_ZN5metal|^(llvm\.)?(exp|log|sin|cos|sqrt)": SLOW_OPERATION,
    r"^fmaf$|^llvm\.(fma|fmuladd|[su]m(in|ax)|abs|ct|fsh)": 1,
}
STAND_IN = re.compile(r"^define .*@(_ZNK?(5metal|3mpp)|entry|__truncsfbf2)")


@cache
def compile_counting(source: str) -> ctypes.CDLL:
    """Return a kernel as a shared library that reports its operations to the emulator's runtime."""
    runtime()
    flags = ["-O2", "-ffp-contract=on", "-fno-vectorize", "-fno-slp-vectorize", "-S", "-emit-llvm", "-o", "-"]
    module = clang(as_runnable_cpp(source), *flags)
    module = re.sub(r"^define .*?^}$", lambda found: _with_counts(found[0]), module, flags=re.MULTILINE | re.DOTALL)
    return build(f"{module}\ndeclare void @emulator_count(i32)\n", "-x", "ir", "-O1", "-w")


def _with_counts(function: str) -> str:
    """Return the IR of a function, in which each basic block reports its operations before it ends."""
    if STAND_IN.match(function):
        return function
    lines = []
    operations = 0
    for line in function.splitlines():
        operations += _cost(line)
        if re.match(r"  (br|ret|switch) ", line):
            lines.append(f"  call void @emulator_count(i32 {operations})")
            operations = 0
        lines.append(line)
    return "\n".join(lines)


def _cost(line: str) -> int:
    """Return the operations of one instruction. Loads, stores and moves between registers cost none."""
    instruction = re.match(r"  (?:%\S+ = )?(?:tail )?(\w+) (.*)", line)
    if instruction is None:
        return 0
    name, operands = instruction.groups()
    vector = re.search(r"<(\d+) x ", operands)
    width = int(vector[1]) if vector else 1
    if name == "call":
        function = re.findall(r"@([\w.]+)", operands)[0]
        cost = next((cost for pattern, cost in CALL_COSTS.items() if re.search(pattern, function)), 0)
        return cost if function.startswith("_Z") else cost * width
    if name == "getelementptr":  # An address takes an addition for each index that is not a constant.
        return len(re.findall(r", i\d+ %", operands))
    if name in DIVISIONS:
        return SLOW_OPERATION * width
    return width if name in SIMPLE_INSTRUCTIONS else 0
