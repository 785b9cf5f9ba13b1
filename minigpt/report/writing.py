"""`report`: from folders to a report's files."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from minigpt.report import document, findings, method
from minigpt.report.answer import answer
from minigpt.report.document import Element, Paragraph, Picture, Section, Table, Verdicts
from minigpt.report.outsiders import side_by_side
from minigpt.report.papers import beside_the_papers
from minigpt.report.perplexity import Perplexity
from minigpt.runs.records import RESULTS, Json, Report
from minigpt.settings import Settings
from minigpt.study.arms import arms_of
from minigpt.study.claims import GROUPS, judge_claims
from minigpt.study.effects import families, require_baseline
from minigpt.study.frame import COLUMNS, frame_rows
from minigpt.study.gathering import Folders, as_paths, gather, shareable_settings
from minigpt.support.files import PathLike, write_together
from minigpt.support.lock import holds, own_names, require_free
from minigpt.support.tables import inert
from minigpt.support.validation import Assignments, assigned
from minigpt.training.resolve import normalised

DEFAULT_OUT = Path("runs", "report")
FILES = (RESULTS, "claims.json", "results.csv", "table.tex", "report.md", "report.html")


def report(folders: Folders, *, out: PathLike | None = None, baseline: Assignments = ()) -> Path:
    """Write a report on runs, evaluations, sweeps or earlier reports, and return its report.html."""
    return write_report(folders, out, baseline)[0]


def write_report(
    folders: Folders, out: PathLike | None, baseline: Assignments = ()
) -> tuple[Path, list[Element], str]:
    """The path of report.html, what it opens with, and results.csv."""
    asked = shareable_settings(normalised(Settings.typed(assigned(baseline, "--baseline"))))
    given = as_paths(folders)
    has_a_home = len(given) == 1 and (holds(given[0], "sweep") or holds(given[0], "report"))
    folder = Path(out).expanduser() if out else given[0] if has_a_home else DEFAULT_OUT
    record = gather(given)
    require_baseline(asked, [run.settings for run in record.runs])
    record.baseline = asked or record.baseline
    files, opening = _files(record)
    require_free(folder, "report", files)

    (folder / "figures").mkdir(parents=True, exist_ok=True)
    write_together(folder, files, replacing=own_names(folder, "report"))
    return folder / "report.html", opening, files["results.csv"]


def _files(record: Report) -> tuple[dict[str, str], list[Element]]:
    arms, models = arms_of(record.runs), record.models
    named = filter(None, [record.baseline, *(sweep.baseline for sweep in record.sweeps)])
    compared, claims = families(arms, next(named, {})), judge_claims(arms, models)
    tested, perplexity = [claim for claim in claims if claim["verdict"] != "not tested"], Perplexity(compared)
    opening = [answer(compared, perplexity.main_pictures()), side_by_side(models, arms)]
    lengths, papers = perplexity.against_length(), beside_the_papers(arms)
    sections = [
        *(*opening, lengths, Section("Verdicts", _verdicts(tested, claims)), papers),
        *(perplexity.by_position(), perplexity.learning(), findings.recall(arms), findings.word_order(arms)),
        *([method.dials(), method.method(record, arms), method.limits(record, arms)] if arms else []),
        method.rebuilding(record),
    ]
    sections = _with_distinct_names([section for section in sections if section.elements])
    title = record.sweeps[0].title if record.sweeps else "A report on positional schemes"
    tables = [e for section in (*opening, lengths, papers) for e in section.elements if isinstance(e, Table)]
    pictures = [
        element for section in sections for element in section.elements if isinstance(element, Picture)
    ]
    files = {
        RESULTS: _as_json(record),  # first, since it marks the other files as ours
        "claims.json": json.dumps(claims, indent=1, ensure_ascii=False) + "\n",
        "results.csv": _as_csv(frame_rows(arms, models)),
        "table.tex": document.as_latex(tables + [document.verdict_table(tested)] * bool(tested)),
        "report.md": document.as_markdown(title, sections),  # and this the figures
        **{f"figures/{picture.name}.svg": picture.svg for picture in pictures},
        "report.html": document.as_html(title, sections),
    }
    return files, [element for section in opening for element in section.elements]


def _as_json(record: Report) -> str:
    """Return the text of results.json, which has one run on each line."""
    head = json.dumps(record.model_dump(exclude={"runs"}, exclude_defaults=True), ensure_ascii=False)
    lines = [json.dumps(run.model_dump(), ensure_ascii=False, separators=(",", ":")) for run in record.runs]
    return head.removesuffix("}") + ', "runs": [\n' + ",\n".join(lines) + "\n]}\n"


def _as_csv(rows: Iterable[Json]) -> str:
    """Return the frame of `minigpt.results` as text. pandas would write a length of 256 as 256.0."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        writer.writerow([inert(row.get(column)) for column in COLUMNS])
    return text.getvalue()


def _verdicts(tested: list[Json], claims: list[Json]) -> list[Element]:
    if not tested:
        return []
    in_order = [claim.id for group in GROUPS.values() for claim in group]
    untested = len(claims) - len(tested)
    rest = f"These runs could not test {untested} of the claims. claims.json says what each needs."
    return [
        Verdicts(sorted(tested, key=lambda claim: in_order.index(claim["id"]))),
        *[Paragraph(rest)] * (tested != claims),
    ]


def _with_distinct_names(sections: list[Section]) -> list[Section]:
    counts: Counter[str] = Counter()

    def numbered(picture: Picture) -> Picture:
        counts[picture.name] += 1
        return (
            picture
            if counts[picture.name] == 1
            else replace(picture, name=f"{picture.name}-{counts[picture.name]}")
        )

    return [
        Section(s.title, [numbered(b) if isinstance(b, Picture) else b for b in s.elements]) for s in sections
    ]
