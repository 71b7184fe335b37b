"""Messages, references, events, usage and errors. Data only."""
