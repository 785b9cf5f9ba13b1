"""HTML: pages that open offline, and results that a notebook shows as a table and a plot."""

import base64
import html
from typing import Any


def page(template: str, **values: Any) -> str:
    """Every value is escaped, so that a user's text stays text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(
        loader=PackageLoader("minigpt"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["data_uri"] = data_uri
    return pages.get_template(template).render(**values)


class Displayed(dict[str, Any]):
    """Results that stay the dict that they are."""

    def summary(self) -> str:
        """What the command prints."""
        raise NotImplementedError

    def _rows(self) -> list[dict[str, Any]]:
        return self["rows"]

    def _images(self) -> list[bytes | str]:
        """PNG or SVG."""
        return []

    def to_frame(self) -> Any:
        """The rows, as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self["plan"] if "plan" in self else self._rows())

    def _repr_html_(self) -> str:
        images = [] if "plan" in self else self._images()
        tags = (f'<img alt="plot" style="width: 44rem; max-width: 100%" src="{data_uri(x)}">' for x in images)
        text = f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self.summary())}</pre>'
        return text + "".join(tags)


def framed(whole_page: str) -> str:
    look = "width: 100%; height: 46rem; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{html.escape(whole_page)}"></iframe>'


def data_uri(image: bytes | str) -> str:
    kind, raw = ("svg+xml", image.encode(errors="replace")) if isinstance(image, str) else ("png", image)
    return f"data:image/{kind};base64,{base64.b64encode(raw).decode()}"
