"""From what the user names to a Spec, a Detector or a Decoder."""
