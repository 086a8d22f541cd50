"""Running plans on an NVIDIA GPU through the driver API."""
