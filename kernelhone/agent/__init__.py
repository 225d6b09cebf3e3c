"""The graph, its nodes and the proposers."""
