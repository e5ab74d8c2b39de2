"""Calls functions on single workers of a Dask cluster. No other module uses Dask."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from loopwright.errors import LoopwrightError


class Connection:
    """A Dask client. Its methods raise `OSError` if a worker or the scheduler is gone or slow."""

    def __init__(self, cluster: Any, timeout: float) -> None:
        """`cluster` is a scheduler's address, a client, or an object such as a `LocalCluster`."""
        self._client, self._timeout = _client_of(cluster, timeout), timeout
        self._is_borrowed = self._client is cluster

    def close(self) -> None:
        if not self._is_borrowed:
            self._client.close()

    def workers(self) -> list[str]:
        """Returns the addresses of the workers that the scheduler has now."""
        return sorted(self._wait(self._client.nthreads, self._timeout))

    def call(self, address: str, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function` in the event loop of one worker, and returns or raises what it does.

        It is not submitted as a Dask task, because a task for a lost worker waits for ever. Nor is
        it one call on all workers, which would answer only when the slowest has.
        """

        async def watched() -> Any:
            answer = asyncio.ensure_future(self._client.run(function, *args, workers=[address]))
            try:
                while not (await asyncio.wait([answer], timeout=1))[0]:
                    # The scheduler sees a worker leave at once, but `run` retries for 30 s.
                    self._require_scheduler()
                    if not await self._client.nthreads([address]):
                        raise ConnectionError("the worker has left")
                return answer.result()[address]
            finally:
                answer.cancel()

        return self._wait(watched, timeout)

    def _wait(self, work: Callable[[], Awaitable[Any]], timeout: float) -> Any:
        self._require_scheduler()
        try:
            return self._client.sync(work, callback_timeout=timeout)
        except Exception:  # a client that closes meanwhile fails in many ways
            self._require_scheduler()
            raise

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise ConnectionError("the client is not connected")


def _client_of(cluster: Any, timeout: float) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise LoopwrightError(
            "tuning on a cluster needs Dask. Run pip install 'loopwright[cluster]'."
        ) from error
    if getattr(cluster, "asynchronous", False):
        raise LoopwrightError("tuning cannot wait on an asynchronous client. Pass its address.")
    if isinstance(cluster, Client):
        return cluster
    if not (isinstance(cluster, str) and cluster) and not hasattr(cluster, "scheduler_address"):
        raise LoopwrightError(
            'cluster must be a Dask client or an address such as "tcp://host:8786", '
            f"got {cluster!r}."
        )
    try:
        return Client(cluster, timeout=timeout, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise LoopwrightError(f"cannot reach the cluster at {cluster}: {error}") from error
