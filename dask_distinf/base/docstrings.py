"""Completing the numpydoc docstring of a class with the parameters and attributes that it inherits."""

import inspect
import re

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^\S.*(?:\n .*)*", re.MULTILINE)
_INHERITED_SECTIONS = ("Parameters", "Attributes")


def _parse_sections(docstring: str | None) -> dict[str, str]:
    """Return the text of each section by heading. The summary has the empty heading."""
    parts = ["", *_HEADING.split(inspect.cleandoc(docstring or ""))]
    return {heading: text.strip("\n") for heading, text in zip(parts[::2], parts[1::2], strict=True)}


def inherit_sections(docstring: str | None, parent_docstring: str | None) -> str:
    """Return `docstring` with the parameters and attributes of `parent_docstring` that it does not describe."""
    sections = _parse_sections(docstring)
    parent_sections = _parse_sections(parent_docstring)
    merged = {"": sections.pop("")}
    for heading in _INHERITED_SECTIONS:
        entries: dict[str, str] = {}
        for entry in _ENTRY.findall(f"{sections.pop(heading, '')}\n{parent_sections.get(heading, '')}"):
            entries.setdefault(entry.split()[0], entry)
        merged[heading] = "\n".join(entries.values())
    return "\n\n".join(
        f"{heading}\n{'-' * len(heading)}\n{text}" if heading else text
        for heading, text in (merged | sections).items()
        if text
    )
