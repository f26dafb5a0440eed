"""Tells whether a folder's handler.py has code of its own. The file is only read."""

import ast

from handrail.repo.folder import Folder, read_start

HANDLER_FILE = "handler.py"
HANDLER_CLASS = "class EndpointHandler(handrail.EndpointHandler)"
# What `handrail bundle` writes, apart from docstrings and comments.
_UNEDITED = f"""
import sys
from pathlib import Path
sys.path.insert(0, str(Path(__file__).absolute().with_name("handrail.zip")))
import handrail
{HANDLER_CLASS}: pass
"""


def has_own_code(folder: Folder) -> bool:
    """Return whether the folder has a handler.py that differs from the one that `handrail bundle` writes."""
    return HANDLER_FILE in folder and _statements(read_start(folder.file(HANDLER_FILE))) != _statements(_UNEDITED)


def _statements(source: bytes | str) -> list[str] | None:
    """Return a dump of each top-level statement without docstrings and `pass`, or None if the source is invalid."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            node.body = [each for each in node.body if not _does_nothing(each)]
    return list(map(ast.dump, tree.body))


def _does_nothing(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
