"""What a model's output means. `base` is the interface, and each task is one file."""
