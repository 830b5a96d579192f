"""What is meta-trained: computations that are started and stepped, in episodes of some length."""
