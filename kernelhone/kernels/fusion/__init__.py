"""What the rewrites that move tensor operations into a kernel share."""
