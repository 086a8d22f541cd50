"""From a clean model and the decisions about it to a runnable variant, for any device and shapes."""
