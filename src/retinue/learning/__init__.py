"""What outcomes and feedback have taught, for each tenant, and how it changes a choice."""
