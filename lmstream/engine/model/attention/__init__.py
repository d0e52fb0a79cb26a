"""Fast attention for long blocks and packed texts, and the probes that check it."""
