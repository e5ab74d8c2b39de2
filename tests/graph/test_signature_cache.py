"""The cache of compiled code by signature."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from loopwright.graph.signature_cache import SignatureCache


def never():
    raise AssertionError("it was built again")


@contextmanager
def a_build_in_progress(cache, signature):
    started, may_finish = threading.Event(), threading.Event()

    def build():
        started.set()
        may_finish.wait(60)
        return "slow"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get, signature, build)
        started.wait(60)
        try:
            yield
        finally:
            may_finish.set()


def test_a_value_is_built_once_even_if_it_is_none():
    cache = SignatureCache(4)
    assert cache.get("a", lambda: None) is None
    assert cache.get("a", never) is None


def test_the_least_recently_used_value_makes_room():
    cache = SignatureCache(2)
    for signature in "abac":
        cache.get(signature, signature.upper)
    assert sorted(cache.values()) == ["A", "C"]
    assert cache.find("b") is None


def test_a_guard_chooses_among_the_values_of_a_signature_by_their_last_use():
    cache = SignatureCache(3)
    for value in (2, 3, 4):
        cache.add("a", value)
    assert cache.find("a", lambda x: x % 2 == 0) == 4
    assert cache.find("a", lambda x: x < 3) == 2
    assert cache.find("a", lambda x: x % 2 == 0) == 2
    assert cache.get("a", lambda: 5, lambda x: x > 4) == 5
    assert cache.values() == [5, 2, 4]


def test_values_are_discarded_by_signature_or_by_a_test():
    cache = SignatureCache(8)
    for signature, value in [("a", 1), ("a", 2), ("b", 3), ("b", 4)]:
        cache.add(signature, value)
    cache.discard("a")
    cache.discard("b", lambda x: x == 3)
    cache.discard("c")
    assert cache.values() == [4]


def test_a_build_that_fails_can_be_tried_again():
    cache = SignatureCache(1)
    with pytest.raises(ZeroDivisionError):
        cache.get("a", lambda: 1 / 0)
    assert cache.get("a", lambda: 1) == 1


def test_threads_that_miss_on_one_signature_share_one_build():
    cache = SignatureCache(4)

    def build():
        time.sleep(0.02)
        return object()

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: cache.get(n % 2, build), range(32)))
    assert len(set(found)) == len(cache.values()) == 2


def test_a_build_holds_up_no_other_signature():
    cache = SignatureCache(4)
    with a_build_in_progress(cache, "a"):
        assert cache.get("b", lambda: "quick") == "quick"
        assert cache.find("a") is None
    assert cache.get("a", never) == "slow"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_build_of_its_parent():
    cache = SignatureCache(4)
    with a_build_in_progress(cache, "a"):
        child = multiprocessing.get_context("fork").Process(target=cache.get, args=("a", str))
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0
