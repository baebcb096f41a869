"""What each task family tells a report: results by class, curves and mistakes."""
