"""Ways to move bytes between ranks: MPI, threads and sockets."""
