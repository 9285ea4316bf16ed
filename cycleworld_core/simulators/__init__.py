"""Ground truth for the small worlds: training data and the yardstick for scores."""
