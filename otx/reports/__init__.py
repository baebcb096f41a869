"""report.html and mistakes.csv, for the commands that write a page."""
