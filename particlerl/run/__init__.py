"""What surrounds a learner: the loop, the run folder, torchrun, CUDA graphs and the host process."""
