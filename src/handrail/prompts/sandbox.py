"""Runs a chat template with limits on its time and on what it builds."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.visitor import NodeTransformer

from handrail.core.cancellation import check_cancelled
from handrail.prompts.environment import chat_environment

MAX_SECONDS = 5.0  # counts the thread's own CPU time, so that a busy machine does not fail a template
MAX_LENGTH = 16_000_000  # the longest string or list that a template may build, plus four times its input's length
_MAX_BITS = 65_536
_SEQUENCES = (str, list, tuple)
_PADDING = frozenset({"center", "indent", "ljust", "rjust", "zfill"})


class TemplateLimitError(Exception):
    """The template ran too long, or built too much."""


@dataclass(frozen=True, slots=True)
class _Budget:
    deadline: float
    length: int


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> Template:
    environment: Any = chat_environment()
    environment.filters = environment.filters | {check.__name__: check for check in (_each, _result, _width)}
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table = environment.binop_table | {"*": _multiply, "**": _power}
    environment.concat = _concat
    tree = _AddChecks().visit(environment.parse(source))
    template: Template = environment.from_string(tree.set_environment(environment))
    template.globals = dict(template.globals)  # each render copies them, which is slow for Jinja's ChainMap
    return template


def render(template: Template, variables: Mapping[str, Any]) -> str:
    token = _budget.set(_Budget(time.thread_time() + MAX_SECONDS, MAX_LENGTH + 4 * len(repr(variables))))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


class _AddChecks(NodeTransformer):
    """Rewrites a template's syntax tree, so that it checks its limits at each loop iteration and growing value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        # Jinja compiles a `call` block's call and a block's filter specially, so those nodes must not be wrapped.
        if isinstance(node, nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock):
            node.body = [self.visit(statement) for statement in node.body]
            return node
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_each", node.iter)
        if isinstance(node, nodes.Filter | nodes.Call) and _callee(node) in _PADDING:
            node.args = [_through("_width", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _through("_width", keyword.value)
        grows = isinstance(node, nodes.Add | nodes.Concat | nodes.Mod | nodes.Filter | nodes.Call)
        return _through("_result", node) if grows else node


def _callee(node: nodes.Filter | nodes.Call) -> str | None:
    return node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)


def _through(check: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, check, [], [], None, None, lineno=node.lineno)


# Asking for the context keeps Jinja from running a filter while it compiles.
@pass_context
def _each(_: object, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


@pass_context
def _result(_: object, value: Any) -> Any:
    _check(len(value) if isinstance(value, _SEQUENCES) else 0)
    return value


@pass_context
def _width(_: object, value: Any) -> Any:
    _check(value if isinstance(value, int) else 0)
    return value


def _multiply(left: Any, right: Any) -> Any:
    for value, times in ((left, right), (right, left)):
        if isinstance(value, _SEQUENCES) and isinstance(times, int):
            _check(len(value) * times)
    if isinstance(left, int) and isinstance(right, int):
        _check(bits=left.bit_length() + right.bit_length())
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check(bits=(base.bit_length() - 1) * exponent)
    return base**exponent


def _concat(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        _check(length := length + len(piece))
    return "".join(kept)


def _check(length: int = 0, bits: int = 0) -> None:
    check_cancelled()
    budget = _budget.get()
    if length > budget.length:
        raise TemplateLimitError(f"it builds a text or a list that is over the limit of {MAX_LENGTH:,} in length")
    if bits > _MAX_BITS:
        raise TemplateLimitError(f"it builds a number that is over the limit of {_MAX_BITS:,} bits")
    if time.thread_time() > budget.deadline:
        raise TemplateLimitError(f"it runs for longer than the limit of {MAX_SECONDS:g} s")
