"""A Griffe extension for the API reference, which is otherwise read from the source alone."""

import inspect
from importlib import import_module
from typing import Any

import griffe


class MadeFunctions(griffe.Extension):
    """Shows a function that a factory made, such as `ops.add`, as if it had been written out."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for module in _modules(pkg):
            for name in set(module.exports or ()) & set(module.members):
                if (member := module[name]).is_attribute:
                    _describe(member.final_target if member.is_alias else member)
                elif member.is_module and _is_hidden(member):
                    module.set_member(name, member[name])


def _is_hidden(module: griffe.Module) -> bool:
    """Whether a function shadows the module, as after `from .verify import verify`."""
    return not inspect.ismodule(getattr(import_module(module.parent.path), module.name))


def _modules(module: griffe.Module) -> list[griffe.Module]:
    children = (x for x in module.members.values() if not x.is_alias and x.is_module)
    return [module, *(inner for child in children for inner in _modules(child))]


def _describe(attribute: griffe.Attribute) -> None:
    value = getattr(import_module(attribute.module.path), attribute.name)
    if not callable(value) or hasattr(value, "__origin__"):  # the latter is a type alias
        return
    signature = inspect.signature(value)
    parameters = (
        griffe.Parameter(
            x.name,
            annotation=x.annotation if isinstance(x.annotation, str) else None,
            kind=griffe.ParameterKind[x.kind.name.lower()],
            default=None if x.default is x.empty else repr(x.default),
        )
        for x in signature.parameters.values()
    )
    returns = signature.return_annotation
    function = griffe.Function(
        attribute.name,
        parameters=griffe.Parameters(*parameters),
        returns=returns if isinstance(returns, str) else None,
        docstring=attribute.docstring or griffe.Docstring(inspect.getdoc(value) or ""),
    )
    attribute.parent.set_member(attribute.name, function)
