"""The servers: thin protocol adapters over one engine."""
