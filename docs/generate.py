"""Write the reference from the code: `python docs/generate.py`.

A module in generators/ with a function `page` writes the page of its name. What its `promises` gives is added to
tests/promised.txt, from which this never removes anything.
"""

import importlib
from pathlib import Path
from types import ModuleType

DOCS = Path(__file__).parent
PROMISED = DOCS.parent / "tests" / "promised.txt"


def generators() -> dict[str, ModuleType]:
    names = sorted(file.stem for file in (DOCS / "generators").glob("*.py"))
    return {name: importlib.import_module(f"generators.{name}") for name in names}


def pages() -> dict[Path, str]:
    notice = "<!-- Written by `python docs/generate.py`. Edit the code, and not this page. -->"
    writers = {name: module for name, module in generators().items() if hasattr(module, "page")}
    return {DOCS / f"{name}.md": f"{notice}\n\n{module.page().strip()}\n" for name, module in writers.items()}


def promises() -> set[str]:
    return {line for module in generators().values() if hasattr(module, "promises") for line in module.promises()}


def promised() -> set[str]:
    return set(PROMISED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | promises())), "utf-8")
