"""What a report is made of, and its formats. Every string is plain text, which each format escapes."""

import re
from dataclasses import dataclass, field
from typing import Any

from tabulate import LATEX_ESCAPE_RULES

from minigpt.support.pages import page
from minigpt.support.tables import printable, table

# What tabulate leaves as it is, although LaTeX would misread it or lack it.
LATEX = {"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"×": r"$\times$", "“": "``", "”": "''", "…": r"\ldots{}"}


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: str = ""  # in bold


@dataclass(frozen=True)
class Command:
    text: str


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    prose: bool = False  # its cells are words, and wrap


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Verdicts:
    claims: list[dict[str, Any]]


@dataclass(frozen=True)
class Dials:
    """The interactive figure."""

    data: dict[str, Any]


Element = Paragraph | Command | Table | Picture | Verdicts | Dials


@dataclass(frozen=True)
class Section:
    title: str
    elements: list[Element] = field(default_factory=list)


def as_html(title: str, sections: list[Section]) -> str:
    html = page("report.html", title=title, sections=sections, kind=lambda element: type(element).__name__)
    return printable(html)


def as_markdown(title: str, sections: list[Section]) -> str:
    parts = [f"# {_markdown(title)}"]
    for section in sections:
        parts += [f"## {section.title}", *map(_markdown_element, section.elements)]
    return "\n\n".join(parts) + "\n"


def as_text(elements: list[Element]) -> str:
    """For a terminal."""
    parts = [f"{e.lead} {e.text}".strip() for e in elements if isinstance(e, Paragraph)]
    tables = [f"{e.caption}\n{table(e.header, e.rows, e.prose)}" for e in elements if isinstance(e, Table)]
    return printable("\n\n".join(["\n".join(parts), *tables]).strip())


def verdict_table(claims: list[dict[str, Any]]) -> Table:
    rows = [[str(claim["id"]), claim["group"], claim["claim"], claim["verdict"]] for claim in claims]
    return Table("The verdict on each claim.", ["", "Kind", "Claim", "Verdict"], rows, prose=True)


def _markdown_element(element: Element) -> str:
    match element:
        case Paragraph(text, ""):
            return _markdown(text)
        case Paragraph(text, lead):
            return f"**{_markdown(lead)}** {_markdown(text)}"
        case Command(text):
            return "    " + printable(" ".join(text.splitlines()))
        case Picture(name, caption):
            return f"![{name}](figures/{name}.svg)\n\n{_markdown(caption)}"
        case Table(caption, header, rows, prose):
            cells = [list(map(_markdown, row)) for row in rows]
            return f"{_markdown(caption)}\n\n{table(list(map(_markdown, header)), cells, prose)}"
        case Dials():
            return "[report.html](report.html) has this figure, with its slider."
        case Verdicts(claims):
            return "\n\n".join([_markdown_element(verdict_table(claims)), *map(_markdown_claim, claims)])


def _markdown_claim(claim: dict[str, Any]) -> str:
    rows = [[part[key] for key in ("what", "figure", "needs", "verdict")] for part in claim["parts"]]
    rule = f"From: {claim['origin']}. Rule: {claim['rule']}"
    elements = [
        Table(rule, ["Part", "Ours", "Needs", "Verdict"], rows, prose=True) if rows else Paragraph(rule)
    ]
    elements += (
        [Paragraph(f"Published: {claim['published']} {claim['source']}.")] if claim["published"] else []
    )
    heading = f"### {claim['id']}. {claim['claim']}\n\n**{claim['verdict'].capitalize()}.**"
    return "\n\n".join([heading, *map(_markdown_element, elements)])


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def as_latex(tables: list[Table]) -> str:
    parts = [
        r"% Needs \usepackage{adjustbox,booktabs}. Names outside Latin scripts need XeLaTeX or LuaLaTeX."
    ]
    for found in tables:
        caption = _one_line(found.caption).translate(str.maketrans(LATEX_ESCAPE_RULES | LATEX))
        tabular = table(found.header, found.rows, found.prose, "latex_booktabs")
        parts += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        parts += [r"\begin{adjustbox}{max width=\linewidth}", tabular.translate(str.maketrans(LATEX))]
        parts += [r"\end{adjustbox}", r"\end{table}"]
    return "\n".join(parts) + "\n"
