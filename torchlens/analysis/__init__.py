"""From a config file to result files."""
