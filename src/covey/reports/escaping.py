"""Keeps users' text as text in the three languages of a report: HTML, script JSON and Plotly labels."""

import html
import json
import re

# Plotly knows few named entities, so quotes must stay as they are. `%` would open a hover template's field.
_PLOTLY_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;"})
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters. The middle goes, since names and paths tend to differ at the end."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 1]}…{text[len(text) - tail :]}"


def without_passwords(text: str) -> str:
    """A tracking URI may hold a name and a password."""
    return _CREDENTIALS.sub("***@", text)


def html_text(value: object, limit: int = 2000) -> str:
    # A file name in a foreign encoding holds lone surrogates, which could not be written as UTF-8.
    return html.escape(shorten(str(value), limit).encode(errors="replace").decode())


def plotly_text(value: object, limit: int = 80) -> str:
    """One line that Plotly shows literally in a tick, a legend or a hover label."""
    return shorten(" ".join(str(value).split()), limit).translate(_PLOTLY_ENTITIES)


def script_json(value: object) -> str:
    """JSON that can neither close the script element around it nor open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
