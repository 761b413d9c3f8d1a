"""The flags and help of each command. Only this package imports Typer."""
