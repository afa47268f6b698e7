"""The auxiliary models of `method="auto"`. Each is fitted on the training rows of one fold only."""
