"""Finds the data files that a `--handler` file reads, by analysing its source without running it."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from handrail.repo.code_files import called_name, named_files, opens_to_write, syntax_tree

# Files that do not count as data: logs, and a bundle's own files. A job records the settings separately.
_NO_DATA = re.compile(r"(.*[-_.])?logs?([-_.].*)?|handrail\.(toml|zip)", re.IGNORECASE)
_WRITES_ITSELF = re.compile(r"write_text|write_bytes|touch|unlink")
_WRITES_AN_ARGUMENT = re.compile(r".*FileHandler|basicConfig|connect|savez?|savetxt|to_(csv|json|parquet|pickle)")
_Variable = tuple[ast.AST | None, str]  # the function that the variable is local to, and the variable's name
_Expression = tuple[ast.AST, ast.AST | None]  # an expression, and the function that contains it


def data_files(model: Path, modules: Collection[Path]) -> set[Path]:
    """Return the files beside `modules` or the model that the code names, without those that it writes."""
    written = _written_names([tree for module in modules if (tree := syntax_tree(module))])
    named = named_files(model, modules).difference(modules)
    return {file for file in named if file.name not in written and not _NO_DATA.fullmatch(file.name)}


def _written_names(trees: list[ast.Module]) -> set[str]:
    """Return the names of the files that the code writes.

    Each path that is written to is traced back, through variables and arguments, to the string literals in it.
    """
    nodes = [each for tree in trees for each in _with_scopes(tree, None)]
    functions = {node.name: node for node, _ in nodes if isinstance(node, ast.FunctionDef)}
    values: defaultdict[_Variable, list[_Expression]] = defaultdict(list)
    waiting: list[_Expression] = []
    for node, scope in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                values[_variable(target, scope)].append((node.value, scope))
        elif isinstance(node, ast.Call):
            waiting += [(path, scope) for path in _written_paths(node)]
            if function := functions.get(called_name(node)):
                parameters = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
                given = [*zip(parameters, node.args, strict=False), *((str(k.arg), k.value) for k in node.keywords)]
                for name, value in given:
                    values[function, name].append((value, scope))
    names: set[str] = set()
    seen: set[_Variable] = set()
    while waiting:
        expression, scope = waiting.pop()
        for node in ast.walk(expression):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.add(re.split(r"[/\\]", node.value)[-1])
            elif isinstance(node, ast.Name | ast.Attribute):
                variable = _variable(node, scope)
                variable = variable if variable in values else (None, variable[1])
                waiting += [] if variable in seen else values.get(variable, [])
                seen.add(variable)
    return names


def _written_paths(call: ast.Call) -> list[ast.expr]:
    name, owner = called_name(call), [call.func.value] if isinstance(call.func, ast.Attribute) else []
    paths = [each.value for each in call.keywords if each.arg in ("file", "filename", "database")]
    module = ast.unparse(owner[0]) if owner else ""
    if opens_to_write(call) or module in ("shelve", "dbm"):
        return [*owner, *call.args[:1], *paths]
    if name == "dump" or (module == "torch" and name == "save") or (module == "os" and name in ("replace", "rename")):
        return call.args[1:2]  # the first argument is the source, and the second the destination
    if _WRITES_AN_ARGUMENT.fullmatch(name):
        return [*call.args[:1], *paths]
    return owner if _WRITES_ITSELF.fullmatch(name) else []


def _variable(node: ast.AST, scope: ast.AST | None) -> _Variable:
    return (scope, node.id) if isinstance(node, ast.Name) else (None, getattr(node, "attr", ""))


def _with_scopes(node: ast.AST, scope: ast.AST | None) -> Iterator[_Expression]:
    for child in ast.iter_child_nodes(node):
        yield child, scope
        yield from _with_scopes(child, child if isinstance(child, ast.FunctionDef) else scope)
