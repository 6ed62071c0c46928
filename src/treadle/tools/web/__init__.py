"""What `fetch` and `web_search` load when they run."""
