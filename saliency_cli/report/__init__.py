"""From a manifest to totals, report.html and results.csv."""
