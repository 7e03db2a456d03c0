"""The Arrow type that holds a set of JSON values.

`Result` declares most of the results' types. Those of `id` and `meta` are the user's, and are
learnt from the values. Values that no one type can hold are kept as JSON text.
"""

from typing import Any, Literal, Self

import msgspec
import pyarrow as pa
from msgspec import inspect

from .arrow import ABSENT

SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
DECLARED = {
    inspect.BoolType: bool,
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.StrType: str,
    inspect.LiteralType: str,
}
MOST_FIELDS, MOST_DEPTH = 256, 16  # past these, an object is no record
EXACT_IN_FLOAT = 2**53


class Column:
    def __init__(self, depth: int = 0) -> None:
        self.kind: type | Literal["json"] | None = None  # None while all values are null
        self.fields: dict[str, Column] = {}  # of an object
        self.is_ever_absent = False  # from the object that it is a field of
        self.items: Column | None = None  # of a list
        self._depth, self._has_objects, self._has_long_integers = depth, False, False
        self._is_fixed = False  # its declaration says all, so its values need no look

    @classmethod
    def declared(cls, kind: inspect.Type, depth: int = 0) -> Self:
        column = cls(depth)
        match kind:
            case inspect.UnionType(types=types):
                [only] = (each for each in types if not isinstance(each, inspect.NoneType))
                return cls.declared(only, depth)
            case inspect.ListType(item_type=item):
                column.kind, column.items = list, cls.declared(item, depth + 1)
                column._is_fixed = column.items._is_fixed
            case inspect.StructType(fields=fields):
                column.kind = dict
                column.fields = {x.name: cls.declared(x.type, depth + 1) for x in fields}
                column._is_fixed = all(
                    x.required and column.fields[x.name]._is_fixed for x in fields
                )
            case _ if type(kind) in DECLARED:
                column.kind, column._is_fixed = DECLARED[type(kind)], True
        return column

    def take(self, value: Any) -> None:
        """Widen the type to hold this value too."""
        if value is None or self._is_fixed or self.kind == "json":
            return
        kind = type(value)
        self._has_long_integers |= kind is int and abs(value) > EXACT_IN_FLOAT
        if {kind, self.kind} == {int, float} and not self._has_long_integers:
            self.kind = float
        elif self.kind not in (None, kind) or self._depth > MOST_DEPTH:
            self.kind = "json"
        elif kind is list:
            self.kind, self.items = list, self.items or Column(self._depth + 1)
            for item in value:
                self.items.take(item)
        elif kind is dict:
            self._take_object(value)
        else:
            self.kind = "json" if kind is int and not -(2**63) <= value < 2**63 else kind

    @property
    def is_json(self) -> bool:
        """Parquet has no empty structs."""
        return self.kind == "json" or (self.kind is dict and not self.fields)

    def arrow_type(self, marks_json: bool = True) -> pa.DataType:
        """Arrow builds nested JSON only as plain text, which is then cast."""
        if self.is_json:
            return pa.json_() if marks_json else pa.string()
        if self.items:
            return pa.list_(self.items.arrow_type(marks_json))
        if self.kind is dict:
            return pa.struct(
                pa.field(
                    name,
                    x.arrow_type(marks_json),
                    metadata={ABSENT: b"1"} if x.is_ever_absent else None,
                )
                for name, x in self.fields.items()
            )
        return SCALARS[self.kind] if isinstance(self.kind, type) else pa.null()

    def stored(self, value: Any) -> Any:
        if value is None or self._is_fixed:
            return value
        if self.is_json:
            return msgspec.json.encode(value).decode()
        if self.items:
            return [self.items.stored(item) for item in value]
        if self.kind is dict:
            return {name: self.fields[name].stored(item) for name, item in value.items()}
        return value

    def _take_object(self, value: dict[str, Any]) -> None:
        for name in self.fields.keys() - value.keys():
            self.fields[name].is_ever_absent = True
        for name, item in value.items():
            if name not in self.fields:
                self.fields[name] = Column(self._depth + 1)
                self.fields[name].is_ever_absent = self._has_objects
            self.fields[name].take(item)
        self.kind, self._has_objects = dict if len(self.fields) <= MOST_FIELDS else "json", True
