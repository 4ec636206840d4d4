import signal
import sys
import time

import pytest

from covey.interrupts import Interrupts


class Finalised:
    def __init__(self, act):
        self.act = act

    def __del__(self):
        self.act()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_in_a_finaliser_still_ends_the_wait():
    with pytest.raises(KeyboardInterrupt) as caught, Interrupts().immediate("Stopped."):  # noqa: PT012
        Finalised(ctrl_c)
        time.sleep(10)
    assert caught.value.__notes__ == ["Stopped."]


def test_other_errors_of_finalisers_are_reported_as_before(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: reported.append(dropped.exc_type))
    with Interrupts().immediate("Stopped."):
        Finalised(lambda: 1 / 0)
    assert reported == [ZeroDivisionError]


def test_ctrl_c_that_is_held_back_wakes_the_waiter_and_is_raised_later():
    woken = []
    interrupts = Interrupts(wake=lambda: woken.append(True))
    with interrupts.caught():
        ctrl_c()
        assert woken == [True]
        with pytest.raises(KeyboardInterrupt):
            interrupts.check()
