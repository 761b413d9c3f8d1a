"""Runs operators on ranks: the transports, the executor, the Communicator and spawn."""
