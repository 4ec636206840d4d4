import pytest

from covey.reports import format_bytes, format_seconds


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.00 kB"),
        (9_999, "10.0 kB"),
        (177_000, "177 kB"),
        (999_999, "1.00 MB"),
        (1.5e9, "1.50 GB"),
        (2e18, "2000 PB"),
        (float("nan"), "n/a"),
    ],
)
def test_bytes_are_decimal_and_round_into_the_next_unit(size, text):
    assert format_bytes(size) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.0002, "<1 ms"),
        (0.21, "210 ms"),
        (0.9999, "1.00 s"),
        (18.64, "18.6 s"),
        (59.99, "1 min 00 s"),
        (119.7, "2 min 00 s"),
        (3599.9, "1 h 00 min"),
        (7800, "2 h 10 min"),
        (86_399, "1 d 00 h"),
        (float("inf"), "n/a"),
    ],
)
def test_seconds_carry_into_the_next_unit(seconds, text):
    assert format_seconds(seconds) == text
