"""Signal handlers wait for the end of a block, and are as they were afterwards."""

import signal
import threading

import pytest

from safetrain._signals import HeldSignals


@pytest.fixture(autouse=True)
def handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_every_handler_runs_after_the_outermost_block():
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("terminated"))
    with pytest.raises(KeyboardInterrupt), HeldSignals():
        with HeldSignals():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
        events.append("finished")
    assert events == ["finished", "terminated"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_goes_through_at_once():
    events = []
    with pytest.raises(KeyboardInterrupt), HeldSignals(), HeldSignals():
        for count in (1, 2):
            signal.raise_signal(signal.SIGINT)
            events.append(count)
    assert events == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_is_set_inside_the_block_stays():
    with HeldSignals():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_holds_nothing():
    seen = []

    def work():
        with HeldSignals():
            seen.append(signal.getsignal(signal.SIGINT))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [signal.default_int_handler]
