"""PTX text to functions, scopes and instructions. Operands stay text until they are decoded."""

import math
import re

import numpy as np

from pycnn.sim.fault import Fault, Unsupported
from pycnn.sim.syntax import Function, Instruction, Module, Scope, Variable
from pycnn.sim.types import DECLARABLE, F32, F64, UNSIGNED

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
      (?P<jump_table>[\w$]+\s*:\s*\.branchtargets[^;]*);
    | (?P<label>[\w$]+)\s*:(?!:)
    | (?P<instruction>[@a-z][^;]*);
    | \.loc\s(?P<position>[^\n]*)
    | \.file\s(?P<file>[^\n]*)
    | \.target\s+(?P<target>\w+)[^\n]*
    | (?P<ignored>\.version\s+\S+|\.address_size\s+64|\.pragma[^;]*;|\.section[^}]*\}|;|\Z)
    | (?P<function>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*[{;])
    | (?P<open>\{) | (?P<close>\})
    | \.reg\b(?P<registers>[^;]*);
    | (?P<variable>\.[^;]*);
    | (?P<unknown>[^\n]+)
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+(?:\s*[+|]\s*[^,\s]+)?")
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)")
_VARIABLE = re.compile(
    r"""\s*(?:\.(?:visible|weak|extern|common)\s+)*\.(?P<space>global|const|shared|local|param)\s+
    (?:\.align\s+(?P<align>\d+)\s+)? \.(?P<type>\w+)\s+
    (?:\.ptr\s*(?:\.\w+\s*)?\.align\s+\d+\s+)?
    (?P<name>[\w$]+)\s*(?P<extents>(?:\[\d*\])*)\s*(?:=(?P<initial>.*))?""",
    re.VERBOSE | re.DOTALL,
)


def parse(ptx: str) -> Module:
    text = _COMMENT.sub(_blank_comment, ptx.rstrip("\0"))
    parser, counted = _Parser(), 0
    for statement in _STATEMENT.finditer(text):
        kind = str(statement.lastgroup)
        start = statement.start(kind)
        parser.line += text.count("\n", counted, start)
        counted = start
        try:
            getattr(parser, f"on_{kind}")(statement[kind])
        except (Unsupported, ValueError) as error:
            raise Fault(
                f"Cannot parse `{statement[0].strip()}` (PTX line {parser.line})."
            ) from error
    return parser.module


def split_list(text: str) -> list[str]:
    """The items of "a, b", "{a, b}" or "(a, b)"."""
    return re.findall(r"[^\s,{}()]+", text)


def literal_bits(text: str, dtype: np.dtype) -> int:
    """The bit pattern of a literal used as `dtype`."""
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        written_as, bits = (F32 if prefix == "0f" else F64), int(text[2:], 16)
        if written_as.itemsize == dtype.itemsize:
            return bits
        value = float(np.array(bits, UNSIGNED[written_as.itemsize]).view(written_as))
    elif dtype.kind in "iub":
        return int(text.rstrip("U"), 0) % (1 << 8 * dtype.itemsize)
    else:
        value = float(text)
    if dtype not in (F32, F64):
        raise Unsupported(f"the literal {text} does not suit a {dtype} operand")
    return int(np.array(value, dtype).view(UNSIGNED[dtype.itemsize]))


def _blank_comment(match: re.Match[str]) -> str:
    return match[0] if match[0][0] == '"' else "\n" * match[0].count("\n")


def _parse_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if not match or match["type"] not in DECLARABLE:
        raise Unsupported(text)
    dtype = DECLARABLE[match["type"]]
    initial = re.findall(r"[^\s,{}]+", match["initial"] or "")
    extents = re.findall(r"\[(\d*)\]", match["extents"])
    count = math.prod(int(extent or len(initial)) for extent in extents)
    align = int(match["align"] or dtype.itemsize)
    return Variable(match["name"], match["space"], dtype, count * dtype.itemsize, align, initial)


def _parse_parameters(text: str | None) -> list[Variable]:
    return [_parse_variable(item) for item in (text or "").split(",") if item.strip()]


class _Parser:
    """One method for each kind of statement."""

    def __init__(self) -> None:
        self.module = Module()
        self.scope = self.module.scope
        self.body: list[Instruction] = []
        self.line = 1
        self.positions: tuple[tuple[int, int], ...] = ()
        self.inlined_through: dict[tuple[str, ...], tuple[tuple[int, int], ...]] = {}

    def on_instruction(self, text: str) -> None:
        match = _INSTRUCTION.match(text)
        if not match:
            raise Unsupported(text)
        guard, opcode, rest = match.groups()
        operands, files = _OPERAND.findall(rest), self.module.files
        self.body.append(
            Instruction(guard, opcode, operands, self.scope, self.line, self.positions, files)
        )

    def on_label(self, name: str) -> None:
        self.scope.labels[name] = len(self.body)

    def on_jump_table(self, text: str) -> None:
        name, _, *labels = split_list(text.replace(":", " "))
        self.scope.jump_tables[name] = labels

    def on_position(self, text: str) -> None:
        here, _, inlining = text.partition(",")
        file, line, column = here.split()
        self.positions = ((int(file), int(line)),)
        if inlining:
            caller = tuple(inlining.split()[-3:])
            self.positions += self.inlined_through.get(caller, ((int(caller[0]), int(caller[1])),))
        self.inlined_through[file, line, column] = self.positions

    def on_file(self, text: str) -> None:
        number, path, _ = text.split('"', 2)
        self.module.files[int(number)] = path.rpartition("/")[2]

    def on_target(self, name: str) -> None:
        self.module.target = name

    def on_function(self, text: str) -> None:
        header = _HEADER.search(text)
        if not header:
            raise Unsupported(text)
        if text.endswith(";"):  # a prototype
            return
        kind, results, name, parameters, rest = header.groups()
        directives = {
            directive: [int(value) for value in split_list(values)]
            for directive, values in re.findall(r"\.(\w+)([\s\d,]*)", rest)
        }
        function = Function(
            name,
            kind == "entry",
            _parse_parameters(results),
            _parse_parameters(parameters),
            directives,
        )
        self.module.functions[name] = function
        self.body, self.positions = function.body, ()
        self.on_open("{")
        self.scope.variables = {each.name: each for each in function.results + function.parameters}

    def on_open(self, _: str) -> None:
        self.scope = Scope(self.scope)

    def on_close(self, text: str) -> None:
        if not self.scope.parent:
            raise Unsupported(text)
        self.scope = self.scope.parent

    def on_registers(self, text: str) -> None:
        type_name, *names = split_list(text)
        if type_name[1:] not in DECLARABLE or names[0].startswith("."):
            raise Unsupported(text)
        for name in names:
            prefix, _, count = name.rstrip(">").partition("<")
            family = [f"{prefix}{number}" for number in range(int(count))] if count else [name]
            self.scope.registers.update(dict.fromkeys(family, DECLARABLE[type_name[1:]]))

    def on_variable(self, text: str) -> None:
        variable = _parse_variable(text)
        self.scope.variables[variable.name] = variable

    def on_ignored(self, _: str) -> None:
        """Directives that do not affect what a kernel computes."""

    def on_unknown(self, text: str) -> None:
        raise Unsupported(text)
