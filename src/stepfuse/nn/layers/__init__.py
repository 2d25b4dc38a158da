"""The layers of a transformer, as functions with torch's signatures."""
