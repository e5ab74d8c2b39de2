"""Importers that turn the models of other frameworks into graphs."""

__all__: list[str] = []
