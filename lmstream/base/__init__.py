"""Settings, errors, files and the other plumbing that every part uses."""
