"""Off-by-one and comparison mutants of a module's functions, and their installation in the running process."""

import ast
import copy
import importlib
import inspect
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import NamedTuple

# For each comparison, the other boundary and the negation.
_COMPARISONS = {
    ast.Lt: (ast.LtE, ast.GtE),
    ast.LtE: (ast.Lt, ast.Gt),
    ast.Gt: (ast.GtE, ast.LtE),
    ast.GtE: (ast.Gt, ast.Lt),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
}
_OPPOSITE_FUNCTIONS = {"ceil": "floor", "max": "min", "min": "max"}
# A value that is assigned to one of these names is also moved by one.
_RANK_NAMES = {"rank", "ranks", "depth", "depths", "window_depth", "remaining_depth"}


class Mutant(NamedTuple):
    module: str
    function: str  # the qualified name
    line: int
    span: tuple[int, int, int, int]
    original: str
    replacement: str
    occurrence: int = 1  # among the function's mutants with the same text

    def __str__(self):
        suffix = f" (occurrence {self.occurrence})" if self.occurrence > 1 else ""
        return f"{self.function}: {self.original} => {self.replacement}{suffix}"


def get_source_path(module):
    return importlib.import_module(module).__file__


def list_mutants(module):
    tree, mutants = ast.parse(Path(get_source_path(module)).read_text(encoding="utf-8")), []
    for name, function in _iter_functions(tree):
        for node in (node for statement in function.body for node in ast.walk(statement)):
            for replacement in _iter_replacements(node):
                mutants.append(Mutant(module, name, node.lineno, _get_span(node), ast.unparse(node), replacement))
    mutants.sort(key=lambda mutant: mutant.span)
    texts = list(map(str, mutants))
    return [mutant._replace(occurrence=texts[: index + 1].count(texts[index])) for index, mutant in enumerate(mutants)]


def _iter_functions(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _iter_functions(node, f"{prefix}{node.name}.")


def _get_span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _iter_replacements(node):
    match node:
        case ast.Compare():
            for index, operator in enumerate(node.ops):
                for replacement in _COMPARISONS.get(type(operator), ()):
                    operators = [*node.ops[:index], replacement(), *node.ops[index + 1 :]]
                    yield ast.unparse(copy.replace(node, ops=operators))
        case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant(value=1)):
            yield from (ast.unparse(copy.replace(node, right=ast.Constant(value))) for value in (0, 2))
        case ast.Call(func=ast.Attribute(attr=name)) if name in _OPPOSITE_FUNCTIONS:
            yield ast.unparse(copy.replace(node, func=copy.replace(node.func, attr=_OPPOSITE_FUNCTIONS[name])))
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if name in _RANK_NAMES:
            for operator in (ast.Add(), ast.Sub()):
                yield ast.unparse(copy.replace(node, value=ast.BinOp(node.value, operator, ast.Constant(1))))


class _Replacer(ast.NodeTransformer):
    def __init__(self, mutant):
        self.mutant = mutant

    def visit(self, node):
        if not isinstance(node, ast.expr | ast.stmt) or _get_span(node) != self.mutant.span:
            return self.generic_visit(node)
        if ast.unparse(node) != self.mutant.original:
            return self.generic_visit(node)
        (statement,) = ast.parse(self.mutant.replacement).body
        return statement if isinstance(node, ast.stmt) else statement.value


def _iter_code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _find_function(module, qualified_name):
    target = importlib.import_module(module)
    for name in qualified_name.split("."):
        target = vars(target)[name]
    return inspect.unwrap(target.fget if isinstance(target, property) else target)


@contextmanager
def install_mutant(mutant):
    """Replaces the function's code object, so that every imported reference to the function is mutated."""
    path, function = get_source_path(mutant.module), _find_function(mutant.module, mutant.function)
    tree = _Replacer(mutant).visit(ast.parse(Path(path).read_text(encoding="utf-8")))
    code_objects = _iter_code_objects(compile(tree, path, "exec"))
    original = function.__code__
    function.__code__ = next(code for code in code_objects if code.co_qualname == mutant.function)
    _clear_caches(mutant.module)
    try:
        yield
    finally:
        function.__code__ = original
        _clear_caches(mutant.module)


def _clear_caches(module):
    for value in vars(importlib.import_module(module)).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()
