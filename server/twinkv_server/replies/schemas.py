"""As much of JSON Schema as it takes to type and to constrain a bare value."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

JSON_TYPES = {
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
}
_MOST_BRANCHES = 256


def branches(schema: Any, root: Schema) -> list[Schema]:
    """A schema's alternatives, free of references and unions. Each names one type, or none."""
    found: list[Schema] = []
    pending: list[tuple[Any, frozenset[str]]] = [(schema, frozenset())]
    for _ in range(_MOST_BRANCHES):  # references may go round
        if not pending:
            break
        one, followed = pending.pop(0)
        one = dict(one) if isinstance(one, Mapping) else {}
        if isinstance(pointer := one.pop("$ref", None), str):
            if pointer not in followed:
                pending.append((_merged(_referent(pointer, root), one), followed | {pointer}))
        elif key := next((key for key in ("anyOf", "oneOf") if listed(one, key)), None):
            pending += [(_merged(option, one), followed) for option in one.pop(key)]
        elif len(listed(one, "allOf")) == 1:
            pending.append((_merged(one.pop("allOf")[0], one), followed))
        else:
            found += _by_type(one)
    return found


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if some value of any type will do."""
    types = {branch.get("type", "") for branch in branches(schema, root)}
    return set() if "" in types else types


def parameter_types(name: str, root: Schema) -> set[str]:
    owns = (
        properties(branch)[name] for branch in branches(root, root) if name in properties(branch)
    )
    return {kind for own in owns for kind in types_of(own, root)}


def properties(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def rebased(value: Any, name: str) -> Any:
    """A part of a schema, for a document that holds the whole of it under `$defs/name`."""
    if isinstance(value, list):
        return [rebased(item, name) for item in value]
    if not isinstance(value, Mapping):
        return value
    moved = {
        key: rebased(item, name) for key, item in value.items() if key not in ("$id", "$schema")
    }
    if isinstance(pointer := value.get("$ref"), str) and pointer.startswith("#"):
        moved["$ref"] = f"#/$defs/{name}{pointer[1:]}"
    return moved


def _by_type(schema: dict[str, Any]) -> Iterator[Schema]:
    values = [schema.pop("const")] if "const" in schema else listed(schema, "enum")
    kinds = schema.pop("type", None)
    if values:
        for kind in dict.fromkeys(map(type, values)):
            yield schema | {
                "type": JSON_TYPES[kind],
                "enum": [v for v in values if type(v) is kind],
            }
    elif kinds:
        yield from (
            schema | {"type": str(kind)} for kind in (kinds if isinstance(kinds, list) else [kinds])
        )
    else:
        yield schema


def _merged(inner: Any, outer: Schema) -> Schema:
    inner = inner if isinstance(inner, Mapping) else {}
    both = {**outer, **inner}
    if "properties" in both:
        both["properties"] = {**properties(outer), **properties(inner)}
    if "required" in both:
        both["required"] = listed(outer, "required") + listed(inner, "required")
    return both


def _referent(pointer: str, root: Schema) -> Any:
    target: Any = root
    for part in pointer.split("/")[1:]:
        target = target.get(part) if isinstance(target, Mapping) else None
    return target
