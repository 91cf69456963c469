"""Result files, run summaries and model descriptions."""
