"""The MPI layer under `graph.collectives`."""
