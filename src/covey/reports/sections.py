"""The cards of a run in their order, which the report and the dashboard share."""

from collections.abc import Iterable, Mapping
from typing import Any

from covey.reports.cards import chart_card, outcomes_card, problems_card, settings_card
from covey.reports.charts import CHARTS
from covey.reports.figure import Chart
from covey.reports.history import History
from covey.reports.quality import quality_cards

Cards = dict[str, str]
"""Each card's HTML, under a key that stays the same as the run goes on."""
Sections = dict[str, Cards]


def run_sections(
    history: History, settings: Mapping[str, Any], sites: str, summary: Mapping[str, Any] | None = None
) -> Sections:
    """`sites` is the card that lists them, which only the dashboard can search and sort."""
    drawn = {heading: chart_cards(draw(history) for draw in charts) for heading, charts in CHARTS.items()}
    return filled(
        {
            "Learning": drawn.pop("Learning"),
            "The final model": quality_cards(summary or {}),
            f"{history.member.capitalize()}s": {"sites": sites, **drawn.pop("Sites")},
            "Time and traffic": drawn.pop("Time and traffic"),
            "Outcomes": {"outcomes": outcomes_card(history), "problems": problems_card(history)},
            **drawn,
            "Settings": {"settings": settings_card(settings)},
        }
    )


def chart_cards(charts: Iterable[Chart | None]) -> Cards:
    return {chart.title: chart_card(chart) for chart in charts if chart}


def filled(sections: Sections) -> Sections:
    """Without the cards and the sections that have nothing to show."""
    kept = {
        heading: {key: html for key, html in cards.items() if html} for heading, cards in sections.items()
    }
    return {heading: cards for heading, cards in kept.items() if cards}
