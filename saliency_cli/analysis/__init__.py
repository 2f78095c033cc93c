"""From results to answers about a whole data set. No torch."""
