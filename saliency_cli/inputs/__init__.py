"""What a run is given: the images, their labels and boxes, and the names of the classes. No torch."""
