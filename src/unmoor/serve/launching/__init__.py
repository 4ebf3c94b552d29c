"""Starting a server in the background or in a container, and stopping it."""
