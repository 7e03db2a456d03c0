"""Jinja's sandbox, with limits. By itself it keeps a template from Python's insides, but lets it
run for ever and fill the memory."""

import json
from collections.abc import Callable, Iterator, Mapping, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .allowance import (
    CHARACTERS_PER_STEP,
    CONTAINERS,
    GROWING,
    STEPS_PER_CALL,
    Allowance,
    check_bits,
)

# Filters that take the same time whatever they are given, and those that only pick among items.
FREE_FILTERS = {"attr", "count", "d", "default", "first", "last", "length"}
PICKING_FILTERS = {
    "items",
    "list",
    "map",
    "reject",
    "rejectattr",
    "reverse",
    "select",
    "selectattr",
}
DICT_ATTRIBUTES = frozenset(dir(dict))

# Unset while compiling, which keeps Jinja from working out a counted expression ahead of time.
_allowance = ContextVar[Allowance]("allowance")


class LimitedTemplate:
    """A template in the dialect of transformers' chat templates. Raises what Jinja raises."""

    def __init__(self, source: str, **options: Any) -> None:
        """options: of a Jinja environment"""
        environment = _Environment(**options)
        tree = _Counting().visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))

    def render(self, variables: Mapping[str, Any]) -> str:
        allowance = Allowance(variables)
        before = _allowance.set(allowance)
        try:
            text = self._template.render(variables)
        finally:
            _allowance.reset(before)
        allowance.spend(0, len(text))
        return text


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        usual = {"trim_blocks": True, "lstrip_blocks": True}
        super().__init__(extensions=[loopcontrols, _GenerationTag], **usual | options)
        del self.globals["lipsum"]
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() - FREE_FILTERS:
            self.filters[name] = _counted_filter(name, self.filters[name])
        self.filters |= {hook.__name__: hook for hook in (_looped, _made, _printed)}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` by way of an exception. Sparing that pays for the counting.
        if type(obj) is dict and attribute in obj and attribute not in DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                check_bits(left.bit_length() + right.bit_length())
            elif operator == "**":
                check_bits((left.bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str | bytes):
            values = [*right] if isinstance(right, tuple) else [right]
            _allowance.get().foresee("format", left, values)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _allowance.get().spend(0, max(len(repeated) * times, 0))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        allowance = _allowance.get()
        allowance.spend(STEPS_PER_CALL)
        if isinstance(function, LoopContext) and args:  # a recursive loop
            args = _looped(args[0]), *args[1:]
        elif (name := getattr(function, "__name__", None)) in GROWING:
            # The sandbox has wrapped `str.format`.
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            args = tuple(map(_listed, args))
            given = [value for key, value in kwargs.items() if not key.endswith("_vars")]
            if name == "join" and args:
                allowance.weigh(args[0])
                allowance.foresee(name, args[0], [subject])
            else:
                allowance.foresee(name, subject, [*args, *given])
        return _made(super().call(context, function, *args, **kwargs))


class _Counting(NodeTransformer):
    """Puts a counting filter around what no hook of the sandbox sees."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through(_looped, cast(nodes.Expr, node.iter))
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_unless_short(part) for part in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_unless_short(part) for part in node.nodes]
        return _through(_made, node)

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        node.left = _uncounted(node.left)  # a chain of sums is counted once
        return _through(_made, node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through(_made, node) if isinstance(node.arg, nodes.Slice) else node

    def visit_List(self, node: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        """`[x, x]` doubles x at no cost, until it is compared."""
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        return node if is_target or not node.find(nodes.Name) else _through(_printed, node)

    visit_Tuple = visit_Dict = visit_List


def _through(hook: Callable[[Any], Any], node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, hook.__name__, [], [], None, None, lineno=node.lineno)


def _uncounted(node: nodes.Expr) -> nodes.Expr:
    match node:
        case nodes.Filter(name="_made", node=nodes.Expr() as inner):
            return inner
    return node


def _unless_short(node: nodes.Expr) -> nodes.Expr:
    match node:
        case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
            return node if len(text) < CHARACTERS_PER_STEP else _through(_printed, node)
    return _through(_printed, _uncounted(node))


def _looped(items: Any) -> Any:
    items = _listed(items)
    if isinstance(items, Sized):
        _allowance.get().spend(len(items))
    return items


def _made(value: Any) -> Any:
    if isinstance(value, (str, list, tuple, bytes)) and len(value) >= CHARACTERS_PER_STEP:
        _allowance.get().spend(0, len(value))
    return value


def _printed(value: Any) -> Any:
    if type(value) is not str:
        _allowance.get().weigh(value)
    elif len(value) >= CHARACTERS_PER_STEP:
        _allowance.get().spend(0, len(value))
    return value


def _listed(value: Any) -> Any:
    """What a filter such as `map` yields has no length to count."""
    return [*value] if isinstance(value, Iterator) and not isinstance(value, Sized) else value


def _counted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    place = int(hasattr(function, "jinja_pass_arg"))  # some are given the environment first

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        allowance, subject, rest = _allowance.get(), args[place], args[place + 1 :]
        if type(subject) is not str:
            subject = _listed(subject)
        if name not in PICKING_FILTERS:
            _printed(subject)
        elif isinstance(subject, (str, *CONTAINERS)):
            allowance.spend(len(subject))
        if name in GROWING:
            allowance.foresee(name, subject, [*rest, *kwargs.values()])
        return _made(function(*args[:place], subject, *rest, **kwargs))

    return counted


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
