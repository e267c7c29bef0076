"""The manual's code. As a script: `manual.py` lists the sets of extras that pages ask for, and
`manual.py EXTRAS` runs the pages that ask for that set."""

import re
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pycnn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extras(page):
    """As pip takes them, such as "[sim]"."""
    text = " ".join(page.read_text().split())
    named = re.search(r"The code on this page needs `pip install '\.(.*?)'`", text)
    return named[1] if named else "[]"


def run(page):
    """A page's blocks run in turn, as one script."""
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        if '.to("cuda")' in block[1] and not pycnn.cuda.is_available():
            continue
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), names)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*sorted(set(map(extras, PAGES))), sep="\n")
    for page in PAGES:
        if extras(page) in sys.argv[1:]:
            print("==", page.name, extras(page), flush=True)
            with TemporaryDirectory() as folder, chdir(folder):
                run(page)
