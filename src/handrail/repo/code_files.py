"""Finds the files in a folder that some Python code needs, by reading the code. The code is never run."""

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_FOLDER_DEPTH = 6  # levels of folders to search; the limit also ends a loop of symbolic links


def with_imports(root: Path, modules: Iterable[Path]) -> set[Path]:
    """Return the `modules` that exist, and every module under `root` that they import, directly or not."""
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) in found or not module.is_file() or not module.is_relative_to(root):
            continue
        found.add(module)
        # Code may add any folder that it names to sys.path.
        search_path = [module.parent, *_named_folders(root, _path_parts([module]))]
        for level, name in _imports(module):
            for start in module.parents[level - 1 : level] if level else search_path:
                waiting += _module_files(start, name)
    return found


def named_files(root: Path, modules: Iterable[Path]) -> set[Path]:
    """Return the files under `root` whose paths can be put together from the strings in `modules`.

    A name without a dot does not count, because it is more often the key of a dictionary than a file.
    """
    modules = list(modules)
    parts = _path_parts(modules)
    starts = {root, *(module.parent for module in modules)}
    folders = {folder for start in starts for folder in _named_folders(start, parts)}
    entries = (entry for folder in folders for entry in folder.iterdir())
    return {entry for entry in entries if entry.name in parts and "." in entry.name and entry.is_file()}


def _named_folders(folder: Path, parts: set[str], depth: int = _MAX_FOLDER_DEPTH) -> Iterator[Path]:
    """Yield `folder`, and each folder below it whose path is made only of the names in `parts`."""
    yield folder
    for entry in folder.iterdir() if depth else ():
        if entry.name in parts and entry.is_dir():
            yield from _named_folders(entry, parts, depth - 1)


def _module_files(start: Path, dotted_name: str) -> Iterator[Path]:
    """Yield the files that an import may run, including the `__init__.py` of each package on its way."""
    for part in filter(None, dotted_name.split(".")):
        start /= part
        yield from (start.with_name(f"{part}.py"), start / "__init__.py")


def _imports(module: Path) -> Iterator[tuple[int, str]]:
    """Yield each import's number of leading dots and its name, except for the standard library and Handrail."""
    for node in _nodes(module):
        match node:
            case ast.Import(names=aliases):
                level, names = 0, [alias.name for alias in aliases]
            case ast.ImportFrom(module=package, names=aliases, level=level):
                names = [f"{package or ''}.{alias.name}" for alias in aliases]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if called_name(node) == "import_module":
                level, names = 0, [name] if name.replace(".", "_").isidentifier() else []
            case _:
                continue
        for name in names:
            if level or name.partition(".")[0] not in (*sys.stdlib_module_names, "handrail"):
                yield level, name


def _path_parts(modules: Iterable[Path]) -> set[str]:
    """Return every string in the modules' code, split at slashes, since any of them may name a file or folder."""
    constants = (node.value for module in modules for node in _nodes(module) if isinstance(node, ast.Constant))
    return {part for text in constants if isinstance(text, str) for part in text.replace("\\", "/").split("/")}


def syntax_tree(module: Path) -> ast.Module | None:
    """Parse a module, or return None if it cannot be read or parsed."""
    try:
        return ast.parse(module.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # the fault is reported when the module is run
        return None


def _nodes(module: Path) -> Iterator[ast.AST]:
    """Yield the nodes of a module's syntax tree, except for code that `_is_irrelevant` rules out."""
    waiting: list[ast.AST] = [tree] if (tree := syntax_tree(module)) else []
    while waiting:
        if not _is_irrelevant(node := waiting.pop()):
            yield node
            waiting += ast.iter_child_nodes(node)


def _is_irrelevant(node: ast.AST) -> bool:
    """Return whether a node is a docstring, a script's main block, or a call that writes a file such as a log.

    None of these shows which files serving reads.
    """
    match node:
        case ast.Expr(value=ast.Constant()):
            return True
        case ast.If(test=ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value="__main__")]), orelse=[]):
            return True
        case ast.Call():
            return opens_to_write(node) or called_name(node).endswith(("FileHandler", "basicConfig"))
    return False


def opens_to_write(call: ast.Call) -> bool:
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    modes = [str(each.value).rstrip("bt+") for each in arguments if isinstance(each, ast.Constant)]
    return called_name(call) == "open" and any(mode in ("w", "a", "x") for mode in modes)


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
