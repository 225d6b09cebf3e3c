"""What a user reads: summaries, reports and JSON documents."""
