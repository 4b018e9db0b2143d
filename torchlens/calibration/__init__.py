"""The splits against the model: their gain, their foregrounds, and the faults that their spectra show."""
