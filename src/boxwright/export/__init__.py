"""Model export. Each exported model is verified against its source."""
