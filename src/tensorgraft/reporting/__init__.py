"""An engine as one web page."""
