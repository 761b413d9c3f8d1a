"""torch.distributed's process group, over the Communicator."""
