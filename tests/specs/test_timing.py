import pytest

import jalon
from jalon.specs.intervals import read_interval
from jalon.specs.orders import Order, read_order
from jalon.statemachine.schedules.service import Schedules

NEW_YORK = "America/New_York"


def days(when):
    """Of January 2030, which starts on a Tuesday."""
    return [int(time[8:10]) for time in Schedules.next(when, after="2030-01-01T00:00", count=4)]


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        *((f"0 9 * * {sunday}", [6, 13, 20, 27]) for sunday in ("0", "7", "sun")),
        ("0 9 * * 1", [7, 14, 21, 28]),
        ("0 9 * * SAT-SUN", [5, 6, 12, 13]),
        ("0 0 9 * * 1", [6, 13, 20, 27]),
        ("0 0 9 ? * 7 *", [5, 12, 19, 26]),
        ("0 0 9 * * 2-6", [1, 2, 3, 4]),
        ("0 0 9 * * 2/2", [2, 4, 7, 9]),
        ("0 0 9 * * MON-FRI 2030", [1, 2, 3, 4]),
        ("0 0 9 * 1 2#2 2030", [14]),
        ("@daily", [2, 3, 4, 5]),
        ("every 2 days", [3, 5, 7, 9]),
    ],
)
def test_five_fields_count_days_from_0_and_more_from_1(when, expected):
    assert days(when) == expected


def test_a_year_field_skips_years_and_comes_to_an_end():
    found = Schedules.next("15 0 0 1 1 * 2031,2100-2104/4", after="2030-06-01T00:00Z")
    assert found == [f"{year}-01-01T00:00:15+00:00" for year in (2031, 2100, 2104)]


@pytest.mark.parametrize("form", ["{}", "0 {}", "0 {} 2026"])
@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2026-03-07T12:00", ["03-08T03:00:00-04:00", "03-09T02:30:00-04:00"]),
        ("0,30 2,3 * * *", "2026-03-07T12:00", ["03-08T03:00:00-04:00", "03-08T03:30:00-04:00"]),
        ("30 1 * * *", "2026-10-31T12:00", ["11-01T01:30:00-04:00", "11-02T01:30:00-05:00"]),
        ("30 1 * * *", "2026-11-01T01:10-05:00", ["11-02T01:30:00-05:00", "11-03T01:30:00-05:00"]),
        ("30 * * * *", "2026-11-01T01:00-04:00", ["11-01T01:30:00-04:00", "11-01T01:30:00-05:00"]),
        ("30 * * * *", "2026-03-08T01:00", ["03-08T01:30:00-05:00", "03-08T03:30:00-04:00"]),
    ],
)
def test_a_daily_time_comes_once_when_the_clocks_change_and_an_hourly_one_each_hour(form, cron, after, expected):
    found = Schedules.next(form.format(cron), tz=NEW_YORK, after=after, count=2)
    assert [time[5:] for time in found] == expected


def test_a_single_time_is_rounded_up():
    assert Schedules.next("at 2030-01-01T09:00:00.000001Z", after="2030-01-01") == ["2030-01-01T09:00:01+00:00"]


@pytest.mark.parametrize(
    ("when", "zone", "example"),
    [
        *((bad, None, "30 9 * * MON-FRI") for bad in ("", "* * * *", "61 * * * *", "0 0 31 2 *", "0 0 9 * * 0")),
        *((bad, None, "30 9 * * MON-FRI") for bad in ("0 0 9 * * * 1800", "*/0 * * * *", "1," * 9999 + "1 * * * *")),
        *((f"every {bad}", None, "5m") for bad in ("", "soon", "0s", "-5m", "5", "500ms", "99999w")),
        *((f"at {bad}", None, "2030-06-01T09:00") for bad in ("noon", "2030-13-01", "0001-01-01", "9999-12-31")),
        *(("@daily", bad, "Europe/Paris") for bad in ("Mars/Olympus", "", "../etc", "Europe", "a\0")),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_timing_gets_an_example(when, zone, example):
    with pytest.raises(jalon.InvalidInput) as raised:
        Schedules.next(when, tz=zone)
    assert example in str(raised.value)


@pytest.mark.parametrize(
    ("task", "seconds", "rest"),
    [
        ("5m Check it", 300, "Check it"),
        ("every 5 minutes, check it", 300, "check it"),
        ("toutes les 5 minutes /side Vérifier la file", 300, "/side Vérifier la file"),
        ("chaque jour /goal Trier", 86400, "/goal Trier"),
        ("/goal 1h30m Tidy up", 5400, "/goal Tidy up"),
        ("Check the queue every 2 hours.", 7200, "Check the queue"),
        ("Check that it ends within 5m", None, "Check that it ends within 5m"),
        ("every day at 9 check it", None, "every day at 9 check it"),
        *((task, None, task) for task in ("every second Tuesday check it", "30 days of logs must go")),
        *((task, None, task) for task in ("Check it at 9am every day", "every day, check it at 17:30")),
        *((task, None, task) for task in ("chaque jour, trier à 9h", "Report on Fridays every week")),
        ("every 5 minutes see if the 9:00 job is over", 300, "see if the 9:00 job is over"),
        ("5 more checks", None, "5 more checks"),
        ("alle 5 Minuten /btw prüfen", None, "/side alle 5 Minuten prüfen"),
    ],
)
def test_a_loops_interval_is_read_only_where_it_is_certain(task, seconds, rest):
    order = read_order(f"/loop {task}")
    assert (order.interval and read_interval(order.interval), order.as_task()) == (seconds, rest)


@pytest.mark.parametrize("task", ["/goals are good", "/etc/hosts is wrong", "Read /goal x", " keep  spaces "])
def test_other_tasks_stay_as_they_are(task):
    assert read_order(task) == Order(task)
