"""Every place that takes a duration reads the same spellings, and keeps its own bounds and errors."""

from datetime import timedelta

import pytest

from jalon import InvalidInput
from jalon.common.rates import describe_rate, read_rate
from jalon.specs.intervals import read_interval, take_interval
from jalon.specs.tables.dates import read_duration
from jalon.specs.tables.rows import BadValue
from jalon.specs.timing import read_timing
from jalon.statemachine.audit.prune import parse_age
from jalon.statemachine.batches.spec import gap_between_rows
from jalon.statemachine.core.clock import to_microseconds

UNITS = {
    0.001: "ms",
    1: "s sec secs second seconds seconde secondes",
    60: "m mn min mins minute minutes",
    3600: "h hr hrs hour hours heure heures",
    86400: "d j day days jour jours",
    604800: "w week weeks semaine semaines",
}
SPELLINGS = {
    "500ms": 0.5,
    "5min": 300,
    "1.5h": 5400,
    "1m1ms": 60.001,
    "0s": 0,
    **dict.fromkeys(["1h30m", " 1H 30 Min ", "1 heure 30 mn", "1:30:00", "PT90M", "pt1h30m"], 5400),
    "2 days, 0:00:01.5": 172801.5,
    "P2D": 172800,
}


def in_a_cell(text):
    def not_a_number():
        raise BadValue("is not a number")

    return read_duration(text, not_a_number)


def assert_read_everywhere(text, seconds):
    assert to_microseconds(text) == round(seconds * 1_000_000)
    assert read_interval(text) == read_interval(f"every {text}") == seconds
    assert in_a_cell(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(("text", "seconds"), SPELLINGS.items())
def test_a_duration_means_the_same_everywhere(text, seconds):
    assert_read_everywhere(text, seconds)


@pytest.mark.parametrize(("seconds", "names"), UNITS.items())
def test_each_unit_is_known_everywhere_and_in_a_rate(seconds, names):
    for name in names.split():
        assert_read_everywhere(f"2{name}", 2 * seconds)
        assert gap_between_rows(f"10/{name}") == seconds * 100_000


@pytest.mark.parametrize("text", ["", "soon", "-5m", "1h30", "5 months", "ms", "1:99:00", "P1Y", "\ud800"])
def test_what_is_no_duration_gets_each_callers_own_refusal(text):
    assert read_interval(text) is None
    with pytest.raises(InvalidInput, match="is not a duration"):
        to_microseconds(text)
    with pytest.raises(BadValue, match="is not a duration"):
        in_a_cell(text)


def test_a_bare_number_is_seconds_but_no_interval():
    assert to_microseconds(" 1.5 ") == 1_500_000
    assert read_duration("90", lambda: 90) == timedelta(seconds=90)
    assert read_interval("5") is None


@pytest.mark.parametrize("text", ["99999w", "9" * 400 + "w"], ids=["long", "too long for a timedelta"])
def test_each_caller_keeps_its_upper_bound(text):
    with pytest.raises(InvalidInput, match="1,000 years"):
        to_microseconds(text)
    with pytest.raises(ValueError, match="from 1 second to 10 years"):
        read_timing(text)


def test_an_interval_is_at_least_a_second():
    assert read_timing("every 1500ms").us == 1_500_000
    with pytest.raises(ValueError, match="from 1 second"):
        read_timing("500ms")
    assert take_interval("500ms is too slow") == (None, "500ms is too slow")


def test_only_a_cell_may_be_negative_so_that_no_prune_takes_it_for_an_age_of_zero():
    assert in_a_cell("-P30D") == timedelta(days=-30)
    with pytest.raises(InvalidInput, match="is not a duration"):
        parse_age("-P30D")


@pytest.mark.parametrize("rate", ["10/month", "10/", "0/s", "10/0s", "-1/s", "nan", "inf/s", "10/s/s", True])
def test_a_rate_needs_a_count_and_a_known_unit(rate):
    with pytest.raises(InvalidInput, match="is not a rate"):
        gap_between_rows(rate)


@pytest.mark.parametrize(
    ("rate", "shown"),
    [
        ("20/s", "20/s"),
        (20, "20/s"),
        (" 600 / Minute ", "600/m"),
        ("10/5s", "10/5s"),
        ("0.5/s", "1/2s"),
        ("9/90m", "9/90m"),
    ],
)
def test_a_rate_keeps_its_window(rate, shown):
    assert describe_rate(*read_rate(rate)) == shown


def test_a_time_of_day_is_not_taken_for_an_interval():
    with pytest.raises(ValueError, match="not a cron expression"):
        read_timing("09:00:00")
    assert read_timing("every 09:00:00").us == 9 * 3600 * 10**6
