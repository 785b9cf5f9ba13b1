"""The report. Queries on the results frame give numbers, templates/sentences.txt words them, and
document.py writes the sections as HTML, Markdown and LaTeX. writing.py puts it all together.
"""
