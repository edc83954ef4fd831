"""What the calls in attention code look like, and which tensors they may write to."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

_ROTATION = re.compile(r"apply.*(rot|rope)|(rotary|rope).*apply")
_NORM = re.compile(r"norm|(^|_)ln(_|$)")
_VIEWS = ("view", "reshape", "transpose", "unflatten", "to")
_ONLY_READ = {*_VIEWS, "size", "chunk", "split", "unbind", "permute", "flatten", "contiguous"}
_ONLY_READ |= {"squeeze", "unsqueeze", "cat", "len", "int", "isinstance", "getattr", "hasattr"}
PROPERTIES = ("shape", "dtype", "device")


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def names(node: ast.AST, context: type) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def is_cat(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or ast.unparse(node.func) != "torch.cat":
        return False
    has_parts = bool(node.args and getattr(node.args[0], "elts", None))
    return has_parts and all(each.arg == "dim" for each in node.keywords)


class Scope:
    """The variables of one function, as far as it has been read.

    Args:
        tree: The function.
        owner: Its class, if it is a method.
        captured: Its variables that inner functions use.
    """

    def __init__(
        self, tree: ast.FunctionDef, owner: type | None, captured: Collection[str]
    ) -> None:
        self.parameters = [each.arg for each in ast.walk(tree.args) if isinstance(each, ast.arg)]
        # The attention module. A processor of diffusers is given it.
        self.module = next((x for x in ("attn", "module", "self") if x in self.parameters), None)
        self.owner, self.captured = owner, captured
        # Two variables may share memory if their sets have a member in common.
        self.memory: dict[str, set[object]] = {name: {name} for name in self.parameters}

    def is_rotation(self, node: ast.AST) -> bool:
        """Whether a call looks like one. What it computes is checked when it is made."""
        if not isinstance(node, ast.Call):
            return False
        name = last_name(node.func)
        if isinstance(node.func, ast.Name):
            takes_tables = {"cos", "sin"} < {last_name(each) for each in node.args}
            return takes_tables or bool(_ROTATION.search(name))
        is_method = inspect.isfunction(inspect.getattr_static(self.owner, name, None))
        return bool(_ROTATION.search(name)) and not is_method  # which may read any state

    def is_child_call(self, node: Any) -> bool:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return False
        is_method = self.module == "self" and hasattr(self.owner, node.func.attr)
        return getattr(node.func.value, "id", "") == self.module and not is_method

    def is_norm(self, node: Any) -> bool:
        if not self.is_child_call(node) or node.keywords or len(node.args) != 1:
            return False
        return bool(_NORM.search(node.func.attr)) and not isinstance(node.args[0], ast.Starred)

    def is_view(self, node: Any) -> bool:
        if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") not in _VIEWS:
            return False
        receiver = getattr(getattr(node.func, "value", None), "id", None)
        return receiver is None or receiver in self.memory  # and not torch

    def memory_of(self, node: Any) -> set[object]:
        """What the value of an expression may share memory with."""
        if isinstance(node, ast.Name):
            return self.memory.get(node.id, set()) if isinstance(node.ctx, ast.Load) else set()
        if isinstance(node, ast.Attribute) and node.attr in PROPERTIES:
            return set()
        if self.is_child_call(node) and not self.is_norm(node):
            return set()  # a projection gives a new tensor
        if self.is_view(node):
            return self.memory_of(node.func.value)
        return set().union(*map(self.memory_of, ast.iter_child_nodes(node)))

    def writes(self, statement: ast.AST) -> Iterator[object]:
        """The memory that it may write to. An unknown callee may write to all that it is given."""
        for node in () if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
            if isinstance(node, ast.AugAssign):
                yield from self.memory.get(last_name(node.target), ())
            elif isinstance(node, (ast.Subscript, ast.Attribute)) and type(node.ctx) is ast.Store:
                yield from self.memory_of(node.value)
            elif isinstance(node, ast.Call) and not self._only_reads(node):
                callee = [] if self.is_child_call(node) else [node.func]
                for each in (*node.args, *node.keywords, *callee):
                    yield from self.memory_of(each)
                if isinstance(node.func, ast.Name):  # it may be an inner function
                    yield from (x for name in self.captured for x in self.memory.get(name, ()))

    def _only_reads(self, call: ast.Call) -> bool:
        if any(each.arg == "out" for each in call.keywords):
            return False
        return self.is_rotation(call) or self.is_norm(call) or last_name(call.func) in _ONLY_READ
