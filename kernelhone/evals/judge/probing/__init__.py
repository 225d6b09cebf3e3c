"""Plans the probes that a candidate is checked on."""
