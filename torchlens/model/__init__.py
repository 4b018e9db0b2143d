"""The data model: theory, experiment, noise, simulations and the Wiener filter."""
