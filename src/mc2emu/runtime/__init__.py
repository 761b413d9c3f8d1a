"""Ranks at work: transports, the executor, the Communicator and launching."""
