"""Find a checkpoint, check it, plan for the hardware, and load it. `checkpoint.open_checkpoint` is the way in."""
