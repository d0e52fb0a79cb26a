"""`lmstream tune`: chooses settings by short runs."""
