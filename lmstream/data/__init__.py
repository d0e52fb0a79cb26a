"""From files to batches. The modules at this level cut texts into shards, and order their blocks."""
