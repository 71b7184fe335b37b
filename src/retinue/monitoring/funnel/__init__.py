"""What became of each conversation, for the figures and for the counters alike."""
