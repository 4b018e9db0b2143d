"""Band powers: their estimation from splits, their covariance and its conditioning, and fits to them."""
