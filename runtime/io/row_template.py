"""`--template`: a prompt made from a row's fields."""

from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2 import nodes
from jinja2.ext import loopcontrols

from ...models.chat.sandbox import LimitedTemplate
from ..errors import RowError, SetupError, log

WHOLE_ROW = "row"  # for fields whose names are no identifiers
MOST_BYTES = 1 << 20


class RowTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        options = {"undefined": jinja2.StrictUndefined, "finalize": _printable}
        try:
            self._template = LimitedTemplate(source, keep_trailing_newline=True, **options)
            # Only parsed: compiling it outside the sandbox would work out its constants.
            tree = jinja2.Environment(extensions=[loopcontrols]).parse(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise SetupError(f"--template is broken: {error}") from None
        names, keys = set(_names_in(tree)), (item.arg for item in tree.find_all(nodes.Getitem))
        self.fields = frozenset(names | {str(x.value) for x in keys if isinstance(x, nodes.Const)})
        # A table has no missing cells, only null ones. Those count as missing, unless tested for.
        tests = [x.test for x in tree.find_all((nodes.If, nodes.CondExpr))]
        tested = (name for x in (*tests, *tree.find_all(nodes.Or)) for name in _names_in(x))
        self._may_be_null = frozenset(tested)
        if not names:
            log.warning("--template gives every row the same prompt; a field is written {{ name }}")

    @classmethod
    def of_flag(cls, text: str) -> Self:
        """The text itself, or @FILE, less the line feed with which editors end a file."""
        if not text.startswith("@"):
            return cls(text)
        try:
            with Path(text[1:]).expanduser().open(encoding="utf-8-sig") as file:
                source = file.read(MOST_BYTES + 1)
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read --template {text}: {error}") from None
        if len(source) > MOST_BYTES:
            raise SetupError(f"--template {text} is over {MOST_BYTES >> 20} MiB")
        return cls(source.removesuffix("\n"))

    def render(self, row: dict[str, Any]) -> str:
        given = {name: x for name, x in row.items() if x is not None or name in self._may_be_null}
        try:
            return self._template.render({WHOLE_ROW: row} | given)
        except jinja2.UndefinedError as error:
            names = ", ".join(repr(name[:40]) for name in row if row[name] is not None)
            raise RowError(
                "template", f"{error}; the row has {names[:400] or 'no fields'}"
            ) from None
        except Exception as error:  # a template can raise whatever Python's operators do
            raise RowError("template", f"the template failed: {error}") from None


def _printable(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("the template prints a value that is null")
    return value


def _names_in(node: nodes.Node) -> list[str]:
    return [x.name for x in (node, *node.find_all(nodes.Name)) if isinstance(x, nodes.Name)]
