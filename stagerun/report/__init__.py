"""report.html, and the charts that a notebook shows too. Nothing here imports torch."""
