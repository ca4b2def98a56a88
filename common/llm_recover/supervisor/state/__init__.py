"""What a replica has that outlives any one engine."""
