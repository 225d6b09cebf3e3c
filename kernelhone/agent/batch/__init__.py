"""A batch is many runs of the one graph: a profile of each workload, a search of each site, and trials."""
