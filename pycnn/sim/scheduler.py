"""Runs a batch of blocks: always the earliest basic block that any lane is ready for.

Lanes that meet at a basic block merge. Lanes that a barrier, a shuffle or a wait holds back
are parked, and tried again when others arrive there or when nothing else can run.
"""

from pycnn.sim.barriers import BlockBarrier
from pycnn.sim.decoder import EXIT, DecodedOp
from pycnn.sim.fault import Fault, LaneFault
from pycnn.sim.flow import BasicBlock, members_of
from pycnn.sim.lanes import Lanes
from pycnn.sim.machine import Machine
from pycnn.sim.types import U32


class Scheduler:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.blocks = machine.launch.kernel.blocks
        self.ready: dict[int, Lanes] = {0: machine.launched}
        self.parked: dict[int, Lanes] = {}
        self.spinning: dict[int, Lanes] = {}  # polled memory in vain, so others go first

    def run(self) -> None:
        while self.ready or self.parked or self.spinning:
            if self.ready:
                index = min(self.ready)
                self._enter(index, self.ready.pop(index))
            else:
                self._resume()

    def _resume(self) -> None:
        for index in sorted(self.parked):
            if self._enter(index, self.parked.pop(index)):
                return
        if not self.spinning:
            raise self._deadlock()
        self.ready, self.spinning = self.spinning, {}

    def _enter(self, index: int, lanes: Lanes) -> bool:
        """Run a basic block for the lanes that need not wait, and say whether there were any."""
        block = self.blocks[index]
        if block.ops[0].wait_condition:
            arrived = lanes | self.parked.pop(index, None)
            lanes = self._end_wait(block.ops[0], arrived)
            if lanes.count < arrived.count:
                self.parked[index] = arrived.without(lanes)
            if not lanes:
                return False
        if self.parked and block.has_effects:
            self._note_bypass(index, lanes)
        self._execute(block, lanes)
        self.machine.launch.executions[index] += lanes.warp_count
        self._branch(block, lanes)
        return True

    def _end_wait(self, op: DecodedOp, arrived: Lanes) -> Lanes:
        assert op.wait_condition
        subject = self.machine.passing_guard(op, arrived)
        try:
            passed = op.wait_condition(self.machine, subject) if subject else subject
        except LaneFault as fault:
            raise self._fault(op, fault) from None
        return passed if subject is arrived else passed | arrived.without(subject)

    def _execute(self, block: BasicBlock, lanes: Lanes) -> None:
        machine, registers = self.machine, self.machine.registers
        machine.active = lanes
        wanted_elsewhere = 0
        for index in (*self.ready, *self.parked, *self.spinning):
            wanted_elsewhere |= self.blocks[index].live_in
        before = [(slot, registers[slot]) for slot in members_of(block.writes & wanted_elsewhere)]
        for op, run, dead in block.code:
            try:
                run(machine)
            except LaneFault as fault:
                raise self._fault(op, fault) from None
            for slot in dead:
                registers[slot] = None
        machine.restore_others(lanes, before)

    def _branch(self, block: BasicBlock, lanes: Lanes) -> None:
        machine, last = self.machine, block.ops[-1]
        if block.jumps:
            jumping = machine.passing_guard(last, lanes)
            if last.selector is None:
                self._send(jumping, block.jumps[0], last)
            else:
                selector = machine.read(last.selector, U32)
                for choice, index in enumerate(block.jumps):
                    self._send(jumping.where(selector == choice), index, last)
            if jumping is not lanes and block.next is not None:
                self._send(lanes.without(jumping), block.next, last)
        elif block.next is not None:
            self._send(lanes, block.next, last)
        machine.is_spinning = False

    def _send(self, lanes: Lanes, index: int, op: DecodedOp) -> None:
        if not lanes:
            return
        if index == EXIT:
            self._exit(lanes, op)
        else:
            queue = self.spinning if self.machine.is_spinning else self.ready
            queue[index] = lanes | queue.get(index)

    def _exit(self, lanes: Lanes, op: DecodedOp) -> None:
        machine = self.machine
        machine.live = machine.live.without(lanes)
        try:
            for unit in machine.units.values():
                unit.on_exit(lanes)
        except LaneFault as fault:
            raise self._fault(op, fault) from None

    def _note_bypass(self, index: int, lanes: Lanes) -> None:
        """Tell the barrier about lanes that run code which follows it while others wait there."""
        barrier = self.machine.units.get(BlockBarrier)
        for place, waiting in self.parked.items():
            if barrier and (place == index or self.blocks[place].reaches >> index & 1):
                barrier.note_bypass(self.blocks[place].ops[0], waiting, lanes)

    def _fault(self, op: DecodedOp, fault: LaneFault) -> Fault:
        name, thread = self.machine.launch.kernel.name, self.machine.describe_lane(fault.lane)
        return Fault(f"{name}: {fault}\n  in {thread}\n  by {op.instruction}")

    def _deadlock(self) -> Fault:
        waits = "".join(
            f"\n  {self.machine.describe_lane(lanes.index[0])} and {lanes.count - 1} others"
            f" wait in {self.blocks[index].ops[0].instruction}"
            for index, lanes in sorted(self.parked.items())
        )
        return Fault(f"{self.machine.launch.kernel.name}: deadlock, no thread can go on{waits}")
