"""Branches, calls and returns, which the scheduler carries out, and hints that change nothing."""

from pycnn.sim.decoder import EXIT, Decoder, Run, do_nothing, instruction
from pycnn.sim.fault import LaneFault, Unsupported
from pycnn.sim.linker import called_name
from pycnn.sim.machine import Machine
from pycnn.sim.types import U32


@instruction("bra")
def branch(decoder: Decoder) -> Run:
    decoder.option("uni")
    op, place = decoder.op, decoder.label(decoder.operand())
    op.jumps = [place]
    if [each for each, _ in decoder.linked.body[place : place + 1]] != [op.instruction]:
        return do_nothing

    def branch_to_itself(machine: Machine) -> None:
        """What is left of a loop that waits on memory that is not volatile."""
        if stuck := machine.passing_guard(op, machine.active):
            raise LaneFault(stuck.index[0], "deadlock: the loop is empty and never ends")

    return branch_to_itself


@instruction("brx")
def branch_by_table(decoder: Decoder) -> Run:
    decoder.require("idx")
    decoder.option("uni")
    selector, name = decoder.source(U32), decoder.operand()
    tables = [s.jump_tables[name] for s in decoder.scope.outwards() if name in s.jump_tables]
    if not tables:
        raise Unsupported(f"{name} is not a list of branch targets")
    op = decoder.op
    op.selector, op.jumps = selector, [decoder.label(label) for label in tables[0]]

    def run(machine: Machine) -> None:
        jumping = machine.passing_guard(op, machine.active)
        if lost := jumping.where(machine.read(selector, U32) >= len(op.jumps)):
            raise LaneFault(lost.index[0], "out-of-bounds index into a table of branches")

    return run


@instruction("ret", "exit")
def leave(decoder: Decoder) -> Run:
    decoder.option("uni")
    returns_to_caller = decoder.mnemonic == "ret" and decoder.frame.caller
    decoder.op.jumps = [decoder.frame.places[-1] if returns_to_caller else EXIT]
    return do_nothing


@instruction("call")
def call(decoder: Decoder) -> Run:
    """The linker has put the callee's body next."""
    decoder.option("uni")
    decoder.operands.clear()
    name = called_name(decoder.op.instruction)
    if name == "__assertfail":
        return _stop(decoder, "an assertion failed")
    if name not in decoder.linked.module.functions:
        raise Unsupported(f"{name} is not a function of this module")
    if decoder.op.guard is not None:
        raise Unsupported("the call is predicated")
    return do_nothing


@instruction("trap")
def trap(decoder: Decoder) -> Run:
    return _stop(decoder, "the kernel trapped")


def _stop(decoder: Decoder, reason: str) -> Run:
    decoder.op.has_effects = True

    def run(machine: Machine) -> None:
        raise LaneFault(machine.active.index[0], reason)

    return run


@instruction("nanosleep")
def sleep(decoder: Decoder) -> Run:
    decoder.require("u32")
    decoder.source(U32)
    return do_nothing


@instruction("griddepcontrol")
def grid_dependency(decoder: Decoder) -> Run:
    """Launches never overlap here."""
    decoder.needs_architecture(90)
    decoder.choice("wait", "launch_dependents")
    return do_nothing


@instruction("prefetch")
def prefetch(decoder: Decoder) -> Run:
    decoder.option("global", "local", "const", "param")
    decoder.choice("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    decoder.address()
    return do_nothing
