"""Training on several processes: starting and coordinating them, DDP and FSDP2."""
