"""Read a paper's table of results, and check it for claims that cannot all hold."""
