"""Ways of rebuilding a kernel's statements that several rewrites share."""
