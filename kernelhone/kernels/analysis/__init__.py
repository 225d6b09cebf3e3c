"""What a kernel computes, read from its source: which axis owns what, and how addresses depend on lanes."""
