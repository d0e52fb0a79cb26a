"""The files of a run directory (lock, journal, status, metrics) and the reporting of a live run."""
