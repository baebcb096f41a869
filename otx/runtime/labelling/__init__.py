"""What a model can say about labels: guesses for unlabelled images, doubts about given ones, and what to label next."""
