"""The graph IR: nodes, the graph that holds them, its printer and its verifier."""
