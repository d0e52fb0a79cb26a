"""The mirror: a copy of a run on other storage, from which the run is restored if its machine is lost."""
