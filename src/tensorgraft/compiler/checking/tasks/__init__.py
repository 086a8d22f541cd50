"""What a model's outputs mean, and the errors that matter for each meaning. `recognition` is the way in."""
