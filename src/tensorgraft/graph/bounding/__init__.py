"""Sizes that depend on the data, such as the boxes left by NMS, as upper bounds with counts on the device."""
