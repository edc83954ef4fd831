"""Edits the syntax tree of attention code, so that its rotations and norms pass through us.

    q = self.q_norm(x).transpose(1, 2)        q = _pe_defer(self, self.q_norm, x).transpose(1, 2)
    q = apply_rotary(q, cos, sin)        ->   q = _pe_rotate(self, apply_rotary, q, cos, sin)

A deferred norm is no tensor, and no other code ever sees it. Before a statement that uses one in
another way, or that may write to its input, we add ``q = _pe_real(q)``, which runs the norm.
"""

import ast
from collections.abc import Callable
from typing import Any

from pe_kernels.hf.fusion import syntax

Norms = frozenset[str]  # children of the attention module, by name
_NONE: Norms = frozenset()


def _helper(name: str, at: ast.Call, *args: ast.expr) -> ast.Call:
    call = ast.Call(ast.Name(f"_pe_{name}", ast.Load()), list(args), at.keywords)
    return ast.copy_location(call, at)


def _statement(text: str, at: ast.AST) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


class Rewriter(ast.NodeTransformer):
    """Rewrites ``tree`` in place. ``leads_to_rotation`` says whether a callee has one inside."""

    def __init__(
        self,
        tree: ast.FunctionDef,
        scope: syntax.Scope,
        leads_to_rotation: Callable[[ast.expr], bool],
    ) -> None:
        self._scope, self._leads_to_rotation = scope, leads_to_rotation
        self.rotations: list[Any] = list(filter(scope.is_rotation, ast.walk(tree)))
        self.norms = {syntax.last_name(x.func) for x in ast.walk(tree) if scope.is_norm(x)}  # type: ignore[attr-defined]
        self.fused_norms: set[str] = set()
        self._last_line = max((each.lineno for each in self.rotations), default=0)
        self._loads = syntax.names(tree, ast.Load)
        # The variables that may hold a deferred norm here, and all that ever do.
        self._deferred: dict[str, Norms] = {}
        self._ever_deferred: set[str] = set()
        # Of the present statement: the variables that it needs as tensors, and what it may write.
        self._needed: set[str] = set()
        self._written: set[object] = set()
        self._can_defer = False

        body = self._block(tree.body)
        # _pe_real may name a variable that only one branch has assigned.
        unset = sorted(self._ever_deferred - set(scope.parameters))
        tree.body = [_statement(f"{name} = None", tree) for name in unset] + body

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result, scope = [], self._scope
        for statement in statements:
            head = statement.test if isinstance(statement, ast.If) else statement
            self._written = set(scope.writes(head))
            self._needed = {name for name in self._deferred if self._is_at_risk(name, statement)}
            is_simple = isinstance(statement, (ast.Assign, ast.Return))
            self._can_defer = is_simple and statement.lineno <= self._last_line
            memory, stored = scope.memory_of(head) | {statement}, syntax.names(head, ast.Store)
            assigned = self._rewrite(statement)
            for name in sorted(self._needed & self._deferred.keys()):
                result.append(_statement(f"{name} = _pe_real({name})", statement))
                del self._deferred[name]
            for each in stored:
                scope.memory[each.id] = scope.memory.get(each.id, set()) | memory
            self._deferred = {x: y for x, y in (self._deferred | assigned).items() if y}
            self._ever_deferred |= self._deferred.keys()
            if isinstance(statement, ast.If):
                self._branches(statement)
            result.append(statement)
        return result

    def _branches(self, statement: ast.If) -> None:
        before = dict(self._deferred)
        statement.body = self._block(statement.body)
        after_body, self._deferred = self._deferred, before
        statement.orelse = self._block(statement.orelse)
        for name, norms in after_body.items():
            self._deferred[name] = norms | self._deferred.get(name, _NONE)

    def _is_at_risk(self, name: str, statement: ast.stmt) -> bool:
        """Whether the norm might give another result after the statement, and anyone would see."""
        if not any(each.id == name and each.lineno >= statement.lineno for each in self._loads):
            return False
        is_block = hasattr(statement, "body") and type(statement) not in (ast.If, ast.FunctionDef)
        return is_block or bool(self._scope.memory[name] & self._written)

    def _rewrite(self, statement: Any) -> dict[str, Norms]:
        """Returns the variables that it assigns, with the norms that they may then hold."""
        assigned: dict[str, Norms] = {}

        def assign(target: Any, value: Any) -> Any:
            parts = [getattr(each, "elts", ()) for each in (target, value)]
            has_star = any(isinstance(each, ast.Starred) for each in (*parts[0], *parts[1]))
            if parts[0] and len(parts[0]) == len(parts[1]) and not has_star:
                value.elts = list(map(assign, *parts))
            elif isinstance(target, ast.Name) and target.id not in self._scope.captured:
                value, assigned[target.id] = self._deferring(value)
            else:
                assigned.update((x.id, _NONE) for x in parts[0] if isinstance(x, ast.Name))
                self.visit(target)
                value = self.visit(value)
            return value

        if isinstance(statement, ast.If):
            statement.test = self.visit(statement.test)
        elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            statement.value = assign(statement.targets[0], statement.value)
        else:
            self._needed.add(syntax.last_name(getattr(statement, "target", statement)))  # q *= 2
            self.generic_visit(statement)
            if isinstance(statement, ast.FunctionDef):  # its variables are its own, or captured
                self._needed.clear()
        return assigned

    def _deferring(self, node: Any) -> tuple[ast.expr, Norms]:
        """Rewrites an expression whose value may be a deferred norm."""
        scope = self._scope
        if self._can_defer and isinstance(node, ast.Name) and node.id not in self._needed:
            return node, self._deferred.get(node.id, _NONE)
        if self._can_defer and scope.is_norm(node) and not scope.memory_of(node) & self._written:
            call = _helper("defer", node, node.func.value, node.func, self.visit(node.args[0]))
            return call, frozenset([node.func.attr])
        if scope.is_view(node):
            node.func.value, norms = self._deferring(node.func.value)
            node.args = list(map(self.visit, node.args))
        elif syntax.is_cat(node):
            parts, each = zip(*map(self._deferring, node.args[0].elts), strict=True)
            node.args[0].elts, norms = list(parts), _NONE.union(*each)
            node.args[1:] = map(self.visit, node.args[1:])
            node = _helper("cat", node, *node.args) if norms else node
        else:
            return self.visit(node), _NONE
        node.keywords = list(map(self.visit, node.keywords))
        return node, norms

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            self._needed.add(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_known = node.attr in syntax.PROPERTIES and isinstance(node.value, ast.Name)
        return node if is_known else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._scope.is_rotation(node):
            args = list(map(self._deferring, node.args))
            self.fused_norms.update(*(norms for _, norms in args))
            node.keywords = list(map(self.visit, node.keywords))
            module = ast.parse(str(self._scope.module), mode="eval").body
            first = (ast.copy_location(module, node), self.visit(node.func))
            return _helper("rotate", node, *first, *(each for each, _ in args))
        leads_to_rotation = self._leads_to_rotation(node.func)
        self.generic_visit(node)
        return _helper("call", node, node.func, *node.args) if leads_to_rotation else node
