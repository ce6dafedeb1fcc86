"""Models from files, hubs and endpoints, each made into something that a target can call."""
