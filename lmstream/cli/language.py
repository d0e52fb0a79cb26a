"""The commands for teaching a model a new language."""

import typer

app = typer.Typer()
