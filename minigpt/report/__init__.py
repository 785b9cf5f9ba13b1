"""The report: sections make one `document`, which is written as HTML, Markdown, CSV and LaTeX."""
