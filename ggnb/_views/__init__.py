"""A trace in the model's own terms: tokens, predictions, heads and experts, as data and as text."""
