"""Maps, metrics and statistics, computed inside model replicas."""
