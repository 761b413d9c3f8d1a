"""One operator on real ranks, checked against the reference."""
