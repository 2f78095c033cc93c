"""Loading a classifier, and finding out how it is built."""
