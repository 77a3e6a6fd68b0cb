"""Importing the modules beside a user's file afresh, apart from others of the same name that the process has."""

import ast
import builtins
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_IMPORTERS = "import_module", "__import__"
_PROCESS_IMPORTS = threading.RLock()


def imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    """Those that the code may import, by reading it. `root` is the folder that is on the import path when it runs."""
    for level, name in _imports(tree):
        place = root if level == 0 else file.parents[min(level, len(file.parents)) - 1]
        if not place.is_relative_to(root):
            continue
        # Importing a.b.c also runs a and a.b.
        for part in filter(str.isidentifier, name.split(".")):
            place = place / part
            yield from (found for found in (place / "__init__.py", place.with_suffix(".py")) if found.is_file())


def _imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """The number of leading dots and the name of everything that may be a module."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{alias.name}") for alias in names)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(value=str(name)), *_]
            ) if function in _IMPORTERS:
                yield 0, name


def _file_of(module: object) -> str:
    # Not `module.__file__`, which makes a lazy module load.
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _is_library_in_use(name: str) -> bool:
    """Other libraries would break if a file of the user's took its place."""
    is_installed = bool({"site-packages", "dist-packages"} & {*Path(_file_of(sys.modules.get(name))).parts})
    return name in sys.modules and (is_installed or name in sys.stdlib_module_names or name in ("fedkeel", "__main__"))


class Importer(Loader):
    """Runs the user's files in one folder, which share their modules. Those are in `sys.modules` only meanwhile.

    Args:
        sources: Each file's bytes as first read, which are those that run. Files that are found are added to it.
        read: Gives the bytes of one that is found.

    Attributes:
        already_imported: The modules in the folder that the calling program imported first. They are left to Python,
            since it may have set their variables or hold their classes.
    """

    def __init__(self, folder: Path, sources: dict[Path, bytes], read: Callable[[Path], bytes]) -> None:
        self._read = read
        self._files: set[Path] = set()
        self.already_imported: set[str] = set()
        self._folder = folder
        self._sources = sources
        self._modules: dict[str, ModuleType] = {}
        self._beside: dict[str, bool] = {}
        self._answers: dict[tuple[Any, ...], ModuleType] = {}

    def load(self, file: Path, module: ModuleType) -> tuple[ModuleType, set[Path]]:
        """Run a file as `module`, unless another has imported it. Also gives the files that it imports or may yet."""
        importlib.invalidate_caches()
        self._files = set()
        self._keep(file)
        if _file_of(self._modules.get(file.stem)) == str(file):
            module = self._modules[file.stem]
        else:
            if self._is_beside(file.stem) and not file.with_suffix("").is_dir():
                self._modules[file.stem] = module
            self._run(file, module)
        return module, set(self._files)

    def _run(self, file: Path, module: ModuleType) -> None:
        self._keep(file)
        tree = ast.parse(self._sources[file], file)
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
        if any(self._helpers(function, file) for function in functions):
            # These are called after the process has its own modules back.
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        with self._in_place():
            # Not by Python's loader, whose cached bytecode can miss an edit made within a second.
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not self._is_beside(name) or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        if spec.origin is None:
            # A folder without __init__.py would keep looking up its parent in sys.modules.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        elif spec.origin.endswith(".py") and Path(spec.origin).is_relative_to(self._folder):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        # Ray is sent the module with its loader, and `inspect` asks that for the source.
        module.__loader__ = module.__spec__.loader = SourceFileLoader(module.__name__, _file_of(module))
        self._run(Path(_file_of(module)), module)

    def _keep(self, file: Path) -> None:
        """A function may import a file after the run has copied its code and sites have compared theirs."""
        if file in self._files:
            return
        if file not in self._sources:
            self._sources[file] = self._read(file)
        self._files.add(file)
        # A broken file is reported if it is ever imported.
        with suppress(SyntaxError, ValueError):
            for helper in self._helpers(ast.parse(self._sources[file], file), file):
                with suppress(OSError):
                    self._keep(helper)

    def _helpers(self, tree: ast.AST, file: Path) -> list[Path]:
        helpers = []
        for path in imported_files(tree, file, self._folder):
            top = path.relative_to(self._folder).parts[0].removesuffix(".py")
            if is_callers := not self._is_beside(top) and self._is_callers(top):
                self.already_imported.add(top)
            helpers += [path] * (is_callers or self._is_beside(top))
        return helpers

    def _is_callers(self, top: str) -> bool:
        """Whether the process has imported it from this very folder."""
        held = getattr(sys.modules.get(top), "__dict__", {})
        places = [*held.get("__path__", ()), *filter(None, [held.get("__file__")])]
        own = self._folder / top, self._folder / f"{top}.py"
        return top not in ("fedkeel", "__main__") and any(Path(place).resolve() in own for place in places)

    def _is_beside(self, name: str) -> bool:
        top = name.partition(".")[0]
        if top not in self._beside:
            here = PathFinder.find_spec(top, [str(self._folder)])
            # As in Python, a folder without __init__.py, such as one called datasets, gives way to any real package.
            if here and not here.origin and (other := PathFinder.find_spec(top)) and other.origin:
                here = None
            self._beside[top] = here is not None and not (_is_library_in_use(top) or self._is_callers(top))
        return self._beside[top]

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # C code, such as pickle's, passes an empty list and then looks in sys.modules itself.
        if fromlist == [] or not (level or self._is_beside(name)):
            return builtins.__import__(name, globals, locals, fromlist, level)
        # The statement may be in a forward pass, and so run at every step.
        key = level and globals["__package__"], name, level, *(fromlist or ())
        if key not in self._answers:
            with self._in_place():
                self._answers[key] = builtins.__import__(name, globals, locals, fromlist, level)
        return self._answers[key]

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        with _PROCESS_IMPORTS:
            if self in sys.meta_path:
                yield
                return
            callers = self._take_out()
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            sys.path.insert(0, str(self._folder))
            try:
                yield
            finally:
                self._modules = self._take_out()
                sys.modules.update(callers)
                sys.meta_path.remove(self)
                sys.path.remove(str(self._folder))

    def _take_out(self) -> dict[str, ModuleType]:
        """All but compiled extensions, which cannot be loaded twice."""
        found = {name: _file_of(module) for name, module in sys.modules.copy().items() if self._is_beside(name)}
        return {name: sys.modules.pop(name) for name, file in found.items() if not file or file.endswith(".py")}
