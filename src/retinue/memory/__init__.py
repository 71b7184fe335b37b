"""What outlasts a run: conversations, facts and knowledge."""
