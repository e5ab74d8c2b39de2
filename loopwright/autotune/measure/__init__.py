"""Builds, checks and times candidate schedules, on this machine or on a Dask cluster.

Start at `executor`, whose `pool` of processes each run a `worker`. On a cluster, `cluster` sends
trials over a `connection` to a `remote_runner` on each machine.
"""
