"""Builds the trainer's parts, checks them against the stored run, and prints the plan."""
