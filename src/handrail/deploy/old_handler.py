"""Reads, and never runs, the handler.py that a bundle replaces."""

import ast


def system_prompt_of(source: bytes) -> str | None:
    """The text of its `{"role": "system", "content": ...}`, if that is always one and the same literal."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    contents = [content for node in nodes if (content := _system_content(node))]
    texts = {_text(value) for content in contents for value in _assigned(content, nodes) or [content]}
    return texts.pop() if len(texts) == 1 else None


def _system_content(node: ast.AST) -> ast.AST | None:
    if not isinstance(node, ast.Dict):
        return None
    items = {_text(key): value for key, value in zip(node.keys, node.values, strict=True)}
    return items.get("content") if _text(items.get("role")) == "system" else None


def _assigned(variable: ast.AST, nodes: list[ast.AST]) -> list[ast.AST | None]:
    """Everything that is stored under its name. None stands for a value that is not written out, as after `+=`."""
    if (name := _name(variable)) is None:
        return []
    values: dict[ast.AST, ast.AST | None] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            values |= dict.fromkeys(node.targets if isinstance(node, ast.Assign) else [node.target], node.value)
    stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return [values.get(node) for node in stores if _name(node) == name]


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
