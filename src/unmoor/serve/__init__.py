"""The servers: thin protocol adapters over one engine."""

LOADER_THREAD = "unmoor-repository"  # the name of each thread that loads or closes a model
