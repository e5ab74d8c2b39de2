"""Calls functions on single workers of a Dask cluster. All that is assumed of Dask is here."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from loopwright.errors import LoopwrightError


class Connection:
    """Its methods raise `OSError` if the worker or the scheduler is gone, or takes too long."""

    def __init__(self, cluster: Any, timeout: float) -> None:
        """`cluster` is a scheduler's address, a client, or an object such as a `LocalCluster`."""
        self._client, self._timeout = _client_of(cluster, timeout), timeout
        self._is_borrowed = self._client is cluster

    def close(self) -> None:
        if not self._is_borrowed:
            self._client.close()

    def workers(self) -> list[str]:
        """The addresses of those that the scheduler now has."""
        return sorted(self._wait(self._client.nthreads, self._timeout))

    def call(self, address: str, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        """Runs `function` in the event loop of that worker, and passes on what it raises.

        A task would not do, as one for a worker that has gone waits for ever. Nor would one call
        for all workers, which answers only when the slowest has.
        """

        async def watched() -> Any:
            answer = asyncio.ensure_future(self._client.run(function, *args, workers=[address]))
            try:
                while not (await asyncio.wait([answer], timeout=1))[0]:
                    # The scheduler knows at once, yet would try to reach it for half a minute.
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
