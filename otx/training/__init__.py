"""Training. `trainer` holds the loop, `learner` what a model supplies, and `job` what a run is given."""
