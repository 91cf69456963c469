"""Fits a head to the way its tensors respond to shifted and scaled images, without labels."""
