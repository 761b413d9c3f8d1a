"""A call bound to a schedule: its options, its pieces and its roundings. Nothing here sends."""
