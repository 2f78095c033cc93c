"""What `saliency compare` writes: compare.html and compare.csv."""
