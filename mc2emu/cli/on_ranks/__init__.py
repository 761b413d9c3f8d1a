"""What `run` and `bench` do with their flags. Every rank imports this, so it loads no Typer."""
