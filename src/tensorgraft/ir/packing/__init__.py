"""Packs the real tokens of a padded batch, so that layers do no work for padding."""
